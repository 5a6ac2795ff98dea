// The part of the facade that tracks and profiles.
#include <accel/constants.hpp>
#include <accel/monitoring.hpp>

#include "api/runtime.hpp"
#include "torch_internals/profiler.hpp"
#include "tracking/log_file.hpp"

namespace accel::detail {

void Monitoring::init_trackers(const std::string& project_name, const LogValues& config,
                               const InitTrackersOptions& options) {
  runtime().trackers->open(project_name, config, options, *runtime().step);
}

void Monitoring::log(const LogValues& values, std::optional<int64_t> step) {
  runtime().trackers->log(values, step.value_or(runtime().step->closed_windows()));
}

void Monitoring::end_training() {
  runtime().checkpointer->wait();
  runtime().trackers->close();
}

Scope Monitoring::profile(const ProfileOptions& options) const {
  const Path folder = options.output_trace_dir.empty() ? runtime().trackers->logging_dir()
                                                       : absolute(options.output_trace_dir);
  require_writable(folder);
  const Path trace =
      folder / fmt::format(fmt::runtime(PROFILE_PATTERN_NAME), fmt::arg("suffix", process_index()));
  start_profiler({.device = device(),
                  .records_shapes = options.record_shapes,
                  .records_memory = options.profile_memory});
  return Scope([trace] {
    try {
      stop_profiler([&] { return reserve_file(trace); });
    } catch (const std::exception& error) {
      warn(fmt::format("the profile is lost: {}", without_label(error.what())));
    }
  });
}

StepSummary Monitoring::step_summary(CallSite site) {
  const AtCallSite here(site);
  return runtime().step_clock.summarize(*runtime().job.world, runtime().step->own_windows());
}

}  // namespace accel::detail
