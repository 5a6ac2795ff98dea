#pragma once

#include <accel/monitoring.hpp>

#include "base/phases.hpp"
#include "comm/communicator.hpp"

namespace accel::detail {

/// Times the steps between two calls of `step_summary()`. `steps` counts this job's updates.
class StepClock {
 public:
  /// Restarts the clock, unless there has been a step since the last summary.
  void skip_setup(int64_t steps);
  /// Collective. Gathers each rank's mean times per step, and restarts the clock.
  StepSummary summarize(Communicator& ranks, int64_t steps);

 private:
  std::chrono::steady_clock::time_point since_ = std::chrono::steady_clock::now();
  PhaseTimes times_ = phase_times();
  int64_t steps_ = 0;
};

}  // namespace accel::detail
