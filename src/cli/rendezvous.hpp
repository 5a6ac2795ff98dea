// Numbers the machines of a job whose launchers all run the same line, as torchrun's c10d does.
#pragma once

#include "cli/placement.hpp"

namespace accel::detail {

/// If the placement needs it, waits for the launchers of all machines and sets `own_ranks`. The one
/// that can listen at `main_process_ip` is machine 0, and frees the port before it answers. Throws
/// after `timeout`, or if the port belongs to another job.
void meet_other_launchers(const Config& config, Placement& placement);

}  // namespace accel::detail
