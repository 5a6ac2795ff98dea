#pragma once

#include <deque>
#include <future>
#include <memory>

#include "comm/background_queue.hpp"
#include "comm/parts.hpp"
#include "state/job.hpp"

namespace accel::detail {

/// Runs a shard group's gathers and reductions, each kind in the order in which they are started.
/// All ranks must start the same ones.
///
/// With `overlap` they run in the background. On a GPU each kind then has its own stream, so that a
/// gather that backward waits for does not queue behind a reduction.
class TransferQueue {
 public:
  /// Collective.
  TransferQueue(const Job& job, bool overlap);

  /// On a GPU, reserves the memory for gathers and reductions up to these sizes.
  void reserve(int64_t gathered_bytes, int64_t reduced_bytes);

  /// The result is not valid if the gather has finished already.
  std::shared_future<void> gather(std::vector<PartedTensor> tensors);
  /// `then` runs once the parts are reduced, inside this call or a later one.
  void reduce(std::vector<PartedTensor> tensors, std::function<void()> then);

  /// Afterwards the current stream, and under offloading the host, may use all results.
  void finish_all();

 private:
  struct Lane {
    std::shared_ptr<Communicator> ranks;
    std::shared_ptr<BackgroundQueue> background{};
  };
  struct Running {
    std::shared_future<void> done;
    std::function<void()> then;
  };

  std::shared_future<void> start(const Lane& lane, std::function<void(Communicator&)> work,
                                 std::function<void()> then);
  void finish_all_but(size_t newest);

  std::shared_ptr<Communicator> ranks_;
  c10::Device device_;
  bool offloads_;
  std::deque<Running> running_;
  Lane gathers_;
  Lane reductions_;
};

}  // namespace accel::detail
