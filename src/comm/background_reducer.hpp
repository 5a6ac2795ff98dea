#pragma once

#include <condition_variable>
#include <deque>
#include <future>
#include <memory>
#include <mutex>
#include <thread>

#include "comm/communicator.hpp"

namespace accel::detail {

/// Runs reductions on a thread of its own, in the order in which they were started. MPI's own
/// non-blocking collectives advance only inside MPI calls, so they would not overlap with backward.
class BackgroundReducer {
 public:
  /// Nothing else may use `communicator` while a reduction is unfinished.
  explicit BackgroundReducer(std::shared_ptr<Communicator> communicator);
  BackgroundReducer(const BackgroundReducer&) = delete;
  BackgroundReducer& operator=(const BackgroundReducer&) = delete;
  /// Cancels unfinished reductions rather than wait for ranks that may never start them.
  ~BackgroundReducer();

  /// Keeps `tensor` alive until it is reduced. `get()` on the result waits, and rethrows.
  [[nodiscard]] std::future<void> start_all_reduce(at::Tensor tensor, ReduceOp op);

 private:
  void run(const std::stop_token& stop);

  std::shared_ptr<Communicator> communicator_;
  std::mutex mutex_;
  std::condition_variable_any started_;
  std::deque<std::packaged_task<void()>> queue_;
  std::jthread thread_;
};

}  // namespace accel::detail
