#pragma once

#include <accel/tracker.hpp>

#include <memory>
#include <thread>
#include <variant>

#include "base/waiting.hpp"

namespace accel::detail {

/// Leaves the program's signals to its own threads.
void block_signals_on_this_thread();

/// Keeps a tracker's slowness and failures away from training.
class TrackerThread {
 public:
  /// Stands for the tracker's `start`, `log` or `finish`.
  using Message = std::variant<TrackerRun, LogRecord, RunStatus>;

  /// `name` is for warnings. The tracker counts as stuck when one call takes longer than
  /// `patience`.
  TrackerThread(std::string name, std::shared_ptr<Tracker> tracker, Seconds patience);
  TrackerThread(const TrackerThread&) = delete;
  TrackerThread& operator=(const TrackerThread&) = delete;
  /// Does not wait. A tracker that is stuck stays behind, with its thread.
  ~TrackerThread();

  /// Waits for a tracker that is 1 GiB behind. If that is stuck, the record is dropped.
  void post(Message message);
  /// Has it deliver what was posted now, rather than within a second.
  void hurry();
  /// Waits until that is done. Returns false, with a warning, if the tracker is stuck.
  bool wait();

 private:
  class Mailbox;
  std::shared_ptr<Mailbox> mailbox_;
  std::thread thread_;
};

}  // namespace accel::detail
