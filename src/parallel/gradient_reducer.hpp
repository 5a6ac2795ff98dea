#pragma once

#include <deque>
#include <future>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "comm/background_reducer.hpp"
#include "comm/communicator.hpp"
#include "parallel/replica.hpp"

namespace accel::detail {

using Replicas = std::vector<std::shared_ptr<Replica>>;

/// Averages gradients across ranks, bucket by bucket in one fixed order.
///
/// Ranks tell each other which gradients they have, so a weight may be used on some ranks only, and
/// one that no rank used keeps no gradient. Averaging what is already equal changes nothing, which
/// is why further backward calls can simply add to a reduced gradient and reduce again.
class GradientReducer {
 public:
  struct Settings {
    int64_t bucket_bytes = 0;
    bool overlap = false;
  };

  /// Collective.
  GradientReducer(std::shared_ptr<Communicator> ranks, Settings settings);

  /// Collective. Comes before the backward, if any, whose gradients `finish` averages.
  void begin(Replicas replicas);
  /// Called from autograd's threads, whether or not a reduction has begun.
  void on_gradient(Parameter& parameter);
  /// Collective. Returns when all gradients are averaged.
  void finish();
  /// In place of `finish` when backward threw.
  void abandon();

  /// Buckets that were started during backward so far.
  [[nodiscard]] int64_t overlapped_buckets() const { return overlapped_buckets_; }

 private:
  struct Flight {
    Bucket* bucket;
    std::future<void> done;
  };
  struct Usage;

  void start(Bucket& bucket);
  void land();
  void add_buckets(Replica& replica, const std::vector<Parameter*>& parameters);
  void reduce_rest(Replica& replica, std::span<const Usage> usage,
                   const std::vector<Bucket*>& started);

  std::shared_ptr<Communicator> ranks_;
  std::shared_ptr<Communicator> traffic_;  // With overlap, a second communicator for the thread.
  Settings settings_;
  std::unique_ptr<BackgroundReducer> background_;

  std::mutex mutex_;
  bool reducing_ = false;
  Replicas replicas_;
  std::deque<Bucket*> queued_;  // To be started during backward, in this order.
  std::vector<Flight> flights_;
  int64_t overlapped_buckets_ = 0;
};

}  // namespace accel::detail
