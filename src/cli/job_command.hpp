// The command that starts a job: mpirun, then accel's own wrappers, then the program.
#pragma once

#include "base/process.hpp"
#include "cli/commands.hpp"
#include "cli/placement.hpp"

namespace accel::detail {

/// A single rank on this machine needs no mpirun.
bool needs_mpirun(const Placement& placement);

Command job_command(const Config& config, const Placement& placement, Words program,
                    const Environment& environment);

/// The words that `job_command` gave to the wrappers, as they were before.
std::vector<std::string> unshield(Words words);

/// The running `accel` command.
std::filesystem::path own_path();

}  // namespace accel::detail
