#pragma once

#include <accel/tracker.hpp>

#include <unistd.h>

#include <list>
#include <mutex>

#include "checkpoint/training_state.hpp"
#include "config/settings.hpp"
#include "tracking/tracker_thread.hpp"

namespace accel::detail {

class MlflowSender;

/// An `Accelerator`'s trackers, and the run that they record. Only the main process has any. Any
/// thread may make these calls.
class Trackers {
 public:
  Trackers(TrackingSettings settings, bool is_main_process);
  Trackers(const Trackers&) = delete;
  Trackers& operator=(const Trackers&) = delete;
  /// Closes them. If the process then fails, so has the run.
  ~Trackers();

  /// `training` tells whether the program trains after a load. It must outlive this object.
  void open(const std::string& project_name, const LogValues& config,
            const InitTrackersOptions& options, const TrainingStep& training);
  void log(const LogValues& values, int64_t step);
  /// Does nothing unless they are open. The run has failed if an exception is thrown or handled.
  void close();

  /// For a checkpoint. Files first get what was logged, since a resumed run will not repeat that.
  RunPosition position();
  /// From a checkpoint.
  void move_to(const RunPosition& position);

  [[nodiscard]] const std::filesystem::path& logging_dir() const { return logging_dir_; }

 private:
  /// What is there from `open` to `close`.
  struct Opened {
    TrackerRun run;
    const TrainingStep* training = nullptr;
    std::shared_ptr<MlflowSender> mlflow{};
    std::vector<std::shared_ptr<Tracker>> built_in{};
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

    void add_built_in(std::string name, std::shared_ptr<Tracker> tracker);
    void post(const TrackerThread::Message& message);
    [[nodiscard]] RunStatus status() const;
  };

  void name_run();
  /// As late as possible, so that a load may still say which run this is.
  void start_run(Opened& opened, std::optional<int64_t> resumed_after) const;
  /// Ends the run for the user's trackers, which get a `finish` for each `start`.
  static void interrupt(Opened& opened);
  [[nodiscard]] bool trains_on(const Opened& opened, int64_t step) const;
  /// Returns what marks the run as failed after all, or nothing if a tracker is stuck.
  std::function<void(RunStatus)> close(RunStatus status);

  TrackingSettings settings_;
  std::filesystem::path logging_dir_;
  bool is_main_process_;
  std::recursive_mutex mutex_;
  std::unique_ptr<Opened> opened_;
  RunPosition position_;
  RunPosition ended_;
  bool has_loaded_ = false;
  /// The run may have steps beyond the checkpoint, which are void if training goes on from there.
  bool may_rewind_ = false;
};

}  // namespace accel::detail
