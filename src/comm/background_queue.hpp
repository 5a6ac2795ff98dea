#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <memory>
#include <mutex>
#include <thread>

#include "comm/communicator.hpp"

namespace accel::detail {

/// Runs collectives on a thread of its own, in the order in which they were started. MPI's own
/// non-blocking collectives advance only inside MPI calls, so they would not overlap with backward.
class BackgroundQueue {
 public:
  /// Nothing else may use `communicator` while work is unfinished.
  explicit BackgroundQueue(std::shared_ptr<Communicator> communicator);
  BackgroundQueue(const BackgroundQueue&) = delete;
  BackgroundQueue& operator=(const BackgroundQueue&) = delete;
  /// Cancels unfinished work rather than wait for ranks that may never start it.
  ~BackgroundQueue();

  /// `work` must own what it uses. `get()` on the result waits, and rethrows.
  [[nodiscard]] std::future<void> start(std::function<void(Communicator&)> work);

 private:
  void run(const std::stop_token& stop);

  std::shared_ptr<Communicator> communicator_;
  std::mutex mutex_;
  std::condition_variable_any started_;
  std::deque<std::packaged_task<void()>> queue_;
  std::jthread thread_;
};

}  // namespace accel::detail
