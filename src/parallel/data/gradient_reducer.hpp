#pragma once

#include <accel/comm_hook.hpp>

#include <deque>
#include <future>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "comm/background_queue.hpp"
#include "comm/communicator.hpp"
#include "weights/weight.hpp"

namespace accel::detail {

using Replicas = std::vector<std::shared_ptr<Replica>>;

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

  /// Collective. Comes before the backward, if any, whose gradients `finish` averages.
  void begin(Replicas replicas, double loss_scale);
  /// Called from autograd's threads, whether or not a reduction has begun.
  void on_gradient(Parameter& parameter);
  /// Collective. Returns when all gradients are averaged.
  void finish();
  /// In place of `finish` when backward threw. The other ranks still get the buckets that they
  /// wait for, so that they reach their next collective and learn of the failure.
  void abandon() { start_queued(); }
  /// Waits for what a failed reduction left under way, and lets go of its replicas.
  void settle();

  /// Averages buckets in place of a plain reduction. Not while a reduction is under way.
  void set_hook(CommHook hook);

  /// While an accumulation window is open, new gradients stay out of the buckets.
  void set_idle(bool idle) { is_idle_ = idle; }

  /// Not while a reduction is under way, and on all ranks alike.
  void stop_overlapping() { settings_.overlap = false; }

  /// Buckets that were started during backward so far.
  [[nodiscard]] int64_t overlapped_buckets() const { return overlapped_buckets_; }

 private:
  struct Flight {
    Bucket* bucket;
    std::future<void> done;
  };
  struct Usage;

  void start(Bucket& bucket);
  void start_queued();
  void land();
  /// Can run on the background thread, for as long as the bucket lives.
  [[nodiscard]] std::function<void(Communicator&)> averaging(const Bucket& bucket) const;
  void add_buckets(Replica& replica, const std::vector<Parameter*>& parameters);
  /// Takes the gradients that stay sparse off their weights and out of `usage`, and returns the
  /// parameters whose `sparse_mean` is to be their gradient.
  std::vector<Parameter*> reduce_sparse(std::span<Usage> usage);
  /// Gives new buckets to the weights that share one with a weight that has turned out sparse.
  void part_from_sparse(Replica& replica);
  void reduce_now(const Bucket& bucket);
  void reduce_rest(Replica& replica, std::span<const Usage> usage,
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
  Replicas replicas_;
  std::deque<Bucket*> queued_;  // To be started during backward, in this order.
  std::vector<Flight> flights_;
  int64_t overlapped_buckets_ = 0;
  // Last, so that its thread ends before the buckets that it works on.
  std::unique_ptr<BackgroundQueue> background_;
};

}  // namespace accel::detail
