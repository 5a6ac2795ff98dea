#pragma once

#include <accel/tracker.hpp>

#include <list>

#include "checkpoint/training_state.hpp"
#include "config/settings.hpp"
#include "tracking/tracker_thread.hpp"

namespace accel::detail {

/// An `Accelerator`'s trackers, and the run that they record. Only the main process has any.
class Trackers {
 public:
  Trackers(TrackingSettings settings, bool is_main_process);
  Trackers(const Trackers&) = delete;
  Trackers& operator=(const Trackers&) = delete;
  ~Trackers();

  void open(const std::string& project_name, const LogValues& config,
            const InitTrackersOptions& options);
  void log(const LogValues& values, int64_t step);
  /// Does nothing unless they are open.
  void close(RunStatus status);

  /// For a checkpoint. Files first get what was logged, since a resumed run will not repeat that.
  RunPosition position();
  /// From a checkpoint.
  void move_to(const RunPosition& position);

  [[nodiscard]] const std::filesystem::path& logging_dir() const { return logging_dir_; }

 private:
  void post(const TrackerThread::Message& message);
  /// As late as possible, so that a load may still say which run this is.
  void start_run(int64_t first_step);

  TrackingSettings settings_;
  std::filesystem::path logging_dir_;
  bool is_main_process_;
  bool is_open_ = false;
  bool has_started_ = false;
  TrackerRun run_;
  RunPosition position_;
  RunPosition ended_;
  std::list<TrackerThread> threads_;
  std::vector<TrackerThread*> of_files_;
};

}  // namespace accel::detail
