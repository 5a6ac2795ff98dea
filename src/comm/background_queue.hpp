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

/// Runs collectives beside the computation, in the order in which they were started.
///
/// For CPU ranks it has a thread, since MPI's own non-blocking collectives advance only inside MPI
/// calls. For a GPU it has a stream, and the calling thread launches the work on that, after all
/// that its current stream has been given.
class BackgroundQueue {
 public:
  /// Nothing else may use `communicator` while work is unfinished.
  BackgroundQueue(std::shared_ptr<Communicator> communicator, c10::Device device);
  BackgroundQueue(const BackgroundQueue&) = delete;
  BackgroundQueue& operator=(const BackgroundQueue&) = delete;
  /// Cancels unfinished work rather than wait for ranks that may never start it.
  ~BackgroundQueue();

  /// `work` must own what it uses. `get()` on the result waits, and rethrows. On a GPU it is the
  /// current stream that waits.
  [[nodiscard]] std::future<void> start(std::function<void(Communicator&)> work);

 private:
  void run(const std::stop_token& stop);
  std::future<void> launch(c10::Stream stream, std::function<void(Communicator&)> work);

  std::shared_ptr<Communicator> communicator_;
  std::optional<c10::Stream> stream_;
  std::mutex mutex_;
  std::condition_variable_any started_;
  std::deque<std::packaged_task<void()>> queue_;
  std::jthread thread_;
};

}  // namespace accel::detail
