// The subcommands of `accel`. Each takes the words after its name, and returns the exit code.
#pragma once

#include <span>
#include <string>

namespace accel::detail {

using Words = std::span<const std::string>;

int launch_command(Words words);
int test_command(Words words);
int config_command(Words words);
int env_command(Words words);
int estimate_memory_command(Words words);
int inspect_command(Words words);
int merge_weights_command(Words words);

// Not for users: mpirun starts the first for each rank, that starts the second, and that the
// program.
int stand_in_command(Words words);
int run_rank_command(Words words);
/// In place of mpirun and the stand-in. `ACCEL_RANK` is the first of `LOCAL_WORLD_SIZE` ranks.
int run_ranks_command(Words words);

}  // namespace accel::detail
