// The part of `Accelerator` that shows how training goes: trackers and the profiler.
#pragma once

#include <accel/processes.hpp>
#include <accel/scope.hpp>
#include <accel/tracker.hpp>

#include <filesystem>
#include <iosfwd>

namespace accel {

struct ProfileOptions {
  /// The folder for the trace. By default the option `logging_dir`.
  std::filesystem::path output_trace_dir{};
  bool record_shapes = false;
  bool profile_memory = false;
};

/// Where one rank's time went, in seconds per step.
struct StepTimes {
  double data = 0;           ///< Waiting for a loader's batches.
  double compute = 0;        ///< Time outside the other fields, including the program's own code.
  double communication = 0;  ///< Exchanging data with other ranks, and waiting for them.
  double optimizer = 0;      ///< Clipping and updates.
  double checkpoints = 0;    ///< Saving and loading.
};

struct StepSummary {
  /// The number of steps, each a whole accumulation window. If it is 0, the times are totals.
  int64_t steps = 0;
  std::vector<StepTimes> ranks{};
  /// The slowest rank, if its data, compute and optimizer time is over 10% above the median rank's.
  std::optional<int> straggler{};
};

/// Prints the summary as a table with a row per rank.
std::ostream& operator<<(std::ostream& stream, const StepSummary& summary);

namespace detail {

class Monitoring : public Processes {
 public:
  /// Sets up the trackers on the main process. Call it before or after `resume()`. Throws if a
  /// tracker cannot be used, but never waits for a server.
  void init_trackers(const std::string& project_name, const LogValues& config = {},
                     const InitTrackersOptions& options = {});
  /// Queues the values for the trackers, and returns at once. Only the main process's values are
  /// logged. By default `step` is the number of completed accumulation windows, which a checkpoint
  /// restores. Not collective, and any thread may call it.
  void log(const LogValues& values, std::optional<int64_t> step = std::nullopt);
  /// Waits for a running `async_save`, and for the trackers as long as they make progress. The
  /// destructor does this too. If it is called while an exception is being thrown or handled, it
  /// marks the run as failed.
  void end_training();

  /// Records this rank's operations and collectives. When the scope ends, it writes them as a
  /// Chrome trace named by `PROFILE_PATTERN_NAME` and the rank. If that file exists, the name gets
  /// "_2", "_3" and so on. Not collective.
  Scope profile(const ProfileOptions& options = {}) const;
  /// Collective. Reports where each rank's time went since the last call, leaving out the setup
  /// before the first step. On a GPU it measures the host, which runs ahead of the kernels.
  StepSummary step_summary(CallSite site = CallSite::current());

 protected:
  using Processes::Processes;
  ~Monitoring() = default;
};

}  // namespace detail
}  // namespace accel
