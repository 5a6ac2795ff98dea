#pragma once

#include "base/process.hpp"

namespace accel::detail {

/// Runs a command from `job_command` to its end, and returns the exit code. When this process is
/// told to stop, the ranks get SIGTERM, and are killed after `grace`.
int supervise(Command command, bool is_mpirun, Seconds grace);

}  // namespace accel::detail
