#pragma once

#include <accel/comm_hook.hpp>

#include <deque>
#include <future>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "comm/background_queue.hpp"
#include "comm/communicator.hpp"
#include "parallel/data/bucket.hpp"

namespace accel::detail {

/// The size of a bucket that travels between CPUs during backward, at most `cap`. The first bucket
/// hides nothing before it is full, nor the last one after backward, so a model gets many.
int64_t overlapped_bucket_bytes(int64_t model_bytes, int64_t cap);

/// Averages gradients across ranks, bucket by bucket in one fixed order.
///
/// Ranks tell each other which gradients they have, so a weight may be used on some ranks only, and
/// one that no rank used keeps no gradient. Averaging what is already equal changes nothing, which
/// is why further backward calls can simply add to a reduced gradient and reduce again.
///
/// A gradient that is sparse on every rank that has one stays sparse, and bypasses the buckets.
class GradientReducer {
 public:
  struct Settings {
    int64_t bucket_bytes = 0;
    bool overlap = false;
    c10::Device device = c10::kCPU;
  };

  /// Collective.
  GradientReducer(std::shared_ptr<Communicator> ranks, Settings settings);

  /// Whether buckets start during backward. The ranks must then agree on each `begin`.
  [[nodiscard]] bool overlaps() const { return settings_.overlap; }

  /// Comes before the backward, if any, whose gradients `finish` averages.
  void begin(const WeightList& weights, double loss_scale);
  /// Called from autograd's threads, whether or not a reduction has begun.
  void on_gradient(Weight& weight);
  /// The place to which `on_gradient` would copy the weight's gradient, if that is free.
  at::Tensor lend_place(Weight& weight);
  /// For a gradient that a reduce-scatter writes. Its bucket waits from the first call to the
  /// second. The first returns the gradient's place in the bucket, if that is free.
  static at::Tensor before_write(Weight& weight);
  void after_write(Weight& weight);
  /// For a gradient that has turned out not to exist, though its bucket may have started.
  static void forget_gradient(Weight& weight) { BucketSlot::of(weight).is_sent_ = false; }
  /// Collective. Returns when all gradients are averaged. Returns true only if all ranks have
  /// passed the same `fingerprint`, which saves the caller an agreement.
  bool finish(int64_t fingerprint = 0);
  /// Starts the buckets that still wait for backward. Call it in place of `finish` when backward
  /// threw, so that the other ranks reach their next collective and learn of the failure.
  void start_queued();
  /// Waits for what a failed reduction left under way, and lets go of its weights.
  void settle();

  /// Averages buckets in place of a plain reduction. Not while a reduction is under way.
  void set_hook(CommHook hook);

  /// While an accumulation window is open, new gradients stay out of the buckets.
  void set_idle(bool idle) { is_idle_ = idle; }

  /// All ranks must call it, and not while a reduction is under way.
  void stop_overlapping() { settings_.overlap = false; }

  /// How many buckets have been started during backward so far.
  [[nodiscard]] int64_t overlapped_buckets() const { return overlapped_buckets_; }

 private:
  struct Flight {
    Bucket* bucket;
    std::future<void> done;
  };
  struct Usage;

  void start(Bucket& bucket);
  void start_ready();
  void land();
  /// Can run on the background thread, for as long as the bucket lives.
  [[nodiscard]] std::function<void(Communicator&)> averaging(const Bucket& bucket) const;
  using Slots = std::vector<BucketSlot*>;
  /// The slots' buckets, in the order in which they were made.
  static std::vector<Bucket*> buckets_of(const Slots& slots);
  /// Collective.
  at::Tensor allocate(int64_t count, at::ScalarType dtype);
  void add_buckets(const Slots& slots);
  /// Takes the gradients that stay sparse off their weights and out of `usage`, and returns their
  /// means.
  std::vector<std::pair<BucketSlot*, at::Tensor>> reduce_sparse(std::span<Usage> usage);
  /// Gives new buckets to the weights that share one with a weight that has turned out sparse.
  void part_from_sparse(const Slots& slots);
  void reduce_now(const Bucket& bucket);
  void reduce_rest(const Slots& slots, std::span<const Usage> usage,
                   const std::vector<Bucket*>& started);

  std::shared_ptr<Communicator> ranks_;
  std::shared_ptr<Communicator> traffic_;  // With overlap, a second communicator.
  Settings settings_;
  std::shared_ptr<CommHook> hook_;
  double loss_scale_ = 1;
  int64_t buckets_made_ = 0;

  std::mutex mutex_;
  bool reducing_ = false;
  bool is_idle_ = false;
  std::vector<std::shared_ptr<Weight>> weights_;  // Of the reduction under way.
  std::map<int64_t, Slots> slots_;                // Theirs, by `Origin::call`. No bucket spans two.
  std::deque<Bucket*> queued_;                    // To be started during backward, in this order.
  std::vector<Flight> flights_;
  int64_t overlapped_buckets_ = 0;
  // Last, so that its thread ends before the buckets that it works on.
  std::unique_ptr<BackgroundQueue> background_;
};

}  // namespace accel::detail
