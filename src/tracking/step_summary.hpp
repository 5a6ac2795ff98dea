#pragma once

#include <accel/monitoring.hpp>

#include "base/phases.hpp"
#include "comm/communicator.hpp"

namespace accel::detail {

/// Measures from one summary to the next. `steps` is a count that never goes back.
class StepClock {
 public:
  /// Leaves out the time so far, unless it has seen a step.
  void skip_setup(int64_t steps);
  /// Collective.
  StepSummary summarize(Communicator& ranks, int64_t steps);

 private:
  std::chrono::steady_clock::time_point since_ = std::chrono::steady_clock::now();
  PhaseTimes times_ = phase_times();
  int64_t steps_ = 0;
};

std::optional<int> find_straggler(std::span<const StepTimes> ranks);

}  // namespace accel::detail
