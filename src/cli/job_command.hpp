// The command that starts a job: mpirun if it is used, then accel's own wrappers, then the program.
#pragma once

#include "base/process.hpp"
#include "cli/commands.hpp"
#include "cli/placement.hpp"

namespace accel::detail {

/// `free_port` is where the ranks meet if they are on one machine and mpirun does not start them.
Command job_command(const Config& config, const Placement& placement, Words program,
                    const Environment& environment, int free_port);

/// Whether mpirun needs no other host for the job.
bool is_on_this_machine(const Placement& placement);

/// Takes out of a rank's variables what `job_command` added to keep mpirun off the network.
void release_from_loopback(Environment& environment);

/// Undoes the encoding in which `job_command` gets the program's arguments past mpirun.
std::vector<std::string> decode_words(Words words);

/// The running `accel` command.
std::filesystem::path own_path();

}  // namespace accel::detail
