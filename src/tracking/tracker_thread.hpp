#pragma once

#include <accel/tracker.hpp>

#include <memory>
#include <thread>
#include <variant>

#include "base/waiting.hpp"

namespace accel::detail {

/// Blocks all signals, so that they are delivered to the program's own threads.
void block_signals_on_this_thread();

/// Calls a tracker on a thread of its own, so that it cannot slow training down. What the tracker
/// throws becomes a warning.
class TrackerThread {
 public:
  /// Stands for the tracker's `start`, `log` or `finish`.
  using Message = std::variant<TrackerRun, LogRecord, RunStatus>;

  /// `name` appears in warnings. A call that takes longer than `patience` counts as stuck.
  TrackerThread(std::string name, std::shared_ptr<Tracker> tracker, Seconds patience);
  TrackerThread(const TrackerThread&) = delete;
  TrackerThread& operator=(const TrackerThread&) = delete;
  /// Does not wait. A tracker that is stuck stays behind, with its thread.
  ~TrackerThread();

  /// Queues a message. If 1 GiB is queued it waits, and drops a record if the tracker is stuck.
  void post(Message message);
  /// Wakes the thread to deliver the queue now. Otherwise it does so once a second.
  void wake();
  /// Waits for the delivery that `wake` asked for. Warns and returns false if the tracker is stuck.
  bool wait();

 private:
  struct Worker;
  std::shared_ptr<Worker> worker_;
  std::thread thread_;
};

}  // namespace accel::detail
