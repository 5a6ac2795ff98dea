#pragma once

#include <accel/tracker.hpp>

#include <unistd.h>

#include <list>
#include <mutex>

#include "checkpoint/training_state.hpp"
#include "config/settings.hpp"
#include "tracking/built_in.hpp"
#include "tracking/tracker_thread.hpp"

namespace accel::detail {

/// An `Accelerator`'s trackers, and the run that they record. Only the main process has any. Any
/// thread may make these calls.
class Trackers {
 public:
  Trackers(TrackingSettings settings, bool is_main_process);
  Trackers(const Trackers&) = delete;
  Trackers& operator=(const Trackers&) = delete;
  /// Closes the trackers. If the process fails afterwards, the run is still marked as failed.
  ~Trackers();

  /// `training` tells whether the program trains after a load. It must outlive this object.
  void open(const std::string& project_name, const LogValues& config,
            const InitTrackersOptions& options, const TrainingStep& training);
  void log(const LogValues& values, int64_t step);
  /// Ends the run, if one is open: as failed if an exception is being thrown or handled.
  void close();

  /// Returns what a checkpoint stores of the run. It first waits for the built-in trackers to
  /// write, since a resumed run will not log those values again.
  RunPosition position();
  /// Continues the run that a loaded checkpoint names.
  void move_to(const RunPosition& position);

  [[nodiscard]] const std::filesystem::path& logging_dir() const { return logging_dir_; }

 private:
  /// The state that exists from `open` to `close`.
  struct Opened {
    TrackerRun run;
    const TrainingStep* training = nullptr;
    std::vector<std::shared_ptr<BuiltInTracker>> built_in{};
    std::list<TrackerThread> built_in_threads{};
    std::list<TrackerThread> user_threads{};
    /// The name that `built_in` last started with.
    std::string started_name{};
    bool has_started = false;
    pid_t process = getpid();
    int64_t windows_at_load = 0;
    /// A run may begin inside a destructor or a catch block.
    int thrown_before = std::uncaught_exceptions();
    std::exception_ptr handled_before = std::current_exception();

    void add_built_in(std::string name, std::shared_ptr<BuiltInTracker> tracker);
    void post(const TrackerThread::Message& message);
    /// Wakes all threads, and waits for the built-in trackers. Returns false if one is stuck.
    bool write_now();
    [[nodiscard]] RunStatus status() const;
  };

  void name_run();
  /// Sends `start` unless that is done. It is put off, since a load may still change the run.
  void start_run(Opened& opened, std::optional<int64_t> resumed_after) const;
  /// Ends the run for the user's trackers, which get a `finish` for each `start`.
  static void interrupt(Opened& opened);
  [[nodiscard]] bool has_resumed_training(const Opened& opened, int64_t step) const;
  /// Returns a callback that can still mark the run as failed. It is empty if a tracker is stuck.
  std::function<void(RunStatus)> close(RunStatus status);

  TrackingSettings settings_;
  std::filesystem::path logging_dir_;
  bool is_main_process_;
  std::recursive_mutex mutex_;
  std::unique_ptr<Opened> opened_;
  RunPosition position_;
  RunPosition ended_;
  bool has_loaded_ = false;
  /// The run may have steps beyond the loaded checkpoint, to be discarded if training resumes.
  bool may_rewind_ = false;
};

}  // namespace accel::detail
