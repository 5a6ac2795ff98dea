#pragma once

#include <accel/tracker.hpp>

#include <chrono>
#include <memory>
#include <thread>
#include <variant>

namespace accel::detail {

/// Keeps a tracker's slowness and failures away from training.
class TrackerThread {
 public:
  using Deadline = std::chrono::steady_clock::time_point;
  /// Stands for the tracker's `start`, `log` or `finish`.
  using Message = std::variant<TrackerRun, LogRecord, RunStatus>;

  /// `name` is for warnings.
  TrackerThread(std::string name, std::shared_ptr<Tracker> tracker);
  TrackerThread(const TrackerThread&) = delete;
  TrackerThread& operator=(const TrackerThread&) = delete;
  /// Does not wait. A tracker that is stuck stays behind, with its thread.
  ~TrackerThread();

  /// Drops a record, with a warning, if too many are waiting.
  void post(Message message);
  /// Has it deliver what was posted now, rather than within a second.
  void hurry();
  /// Whether that was done by the deadline.
  bool wait(Deadline deadline);

  [[nodiscard]] const std::string& name() const;

 private:
  class Mailbox;
  std::shared_ptr<Mailbox> mailbox_;
  std::thread thread_;
};

}  // namespace accel::detail
