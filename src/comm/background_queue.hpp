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

/// Runs collectives in the background while the rank computes, in the order in which they were
/// started.
///
/// On CPUs a thread runs them, since MPI's own non-blocking collectives advance only inside MPI
/// calls. On a GPU the caller launches them on a side stream, which first waits for the current
/// one.
class BackgroundQueue {
 public:
  /// Nothing else may use `communicator` while work is unfinished.
  BackgroundQueue(std::shared_ptr<Communicator> communicator, c10::Device device);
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
