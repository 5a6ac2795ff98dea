#pragma once

#include "base/process.hpp"
#include "cli/placement.hpp"

namespace accel::detail {

struct Ending {
  int exit_code = 0;
  /// This process was told to stop, or warned by SIGUSR1.
  bool was_asked_for = false;
  /// False if mpirun has failed before any rank ran, as it does when it cannot reach a host.
  bool has_started_ranks = true;
};

/// Runs a command from `job_command` to its end. When this process is told to stop, the ranks get
/// SIGTERM, and are killed after `grace`.
Ending supervise(Command command, const Placement& placement, Seconds grace);

}  // namespace accel::detail
