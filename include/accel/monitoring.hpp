// The part of `Accelerator` that shows how training goes: trackers and the profiler.
#pragma once

#include <accel/processes.hpp>
#include <accel/scope.hpp>
#include <accel/tracker.hpp>

#include <filesystem>
#include <iosfwd>

namespace accel {

struct ProfileOptions {
  /// By default the `logging_dir`.
  std::filesystem::path output_trace_dir{};
  bool record_shapes = false;
  bool profile_memory = false;
};

/// Where one rank's time went, in seconds per step.
struct StepTimes {
  double data = 0;           ///< Waiting for a loader's batches.
  double compute = 0;        ///< All that is none of the others, the program's own code included.
  double communication = 0;  ///< Exchanging data with other ranks, and waiting for them.
  double optimizer = 0;      ///< Clipping and updates.
  double checkpoints = 0;    ///< Saving and loading.
};

struct StepSummary {
  /// Closed accumulation windows. Without any, the times are totals.
  int64_t steps = 0;
  std::vector<StepTimes> ranks{};
  /// The rank that keeps the others waiting, if it works a tenth longer than they do.
  std::optional<int> straggler{};
};

/// As a table.
std::ostream& operator<<(std::ostream& stream, const StepSummary& summary);

namespace detail {

class Monitoring : public Processes {
 public:
  /// Sets up the trackers on the main process, before or after `resume()`. Throws if one cannot be
  /// used, but never waits for a server.
  void init_trackers(const std::string& project_name, const LogValues& config = {},
                     const InitTrackersOptions& options = {});
  /// Hands the main process's values to the trackers, and returns at once. `step` is by default the
  /// number of closed accumulation windows, which a checkpoint restores. Not collective, and any
  /// thread may call it.
  void log(const LogValues& values, std::optional<int64_t> step = std::nullopt);
  /// Waits for a save under way, and for the trackers as long as they make progress. The destructor
  /// does this too. Called while an exception is thrown or handled, it marks the run as failed.
  void end_training();

  /// Records this rank's operations and collectives. When the scope ends, it writes them as a
  /// Chrome trace named by `PROFILE_PATTERN_NAME` and the rank. If that file exists, the name gets
  /// "_2", "_3" and so on. Not collective.
  Scope profile(const ProfileOptions& options = {}) const;
  /// Collective. Covers the time since the last call, without the setting up before its first step.
  /// On a GPU it is the host's time, which runs ahead of the kernels.
  StepSummary step_summary(CallSite site = CallSite::current());

 protected:
  using Processes::Processes;
  ~Monitoring() = default;
};

}  // namespace detail
}  // namespace accel
