// The subcommands of `accel`. Each takes the words after its name, and returns the exit code.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace accel::detail {

using Words = std::span<const std::string>;

int launch_command(Words words);
int test_command(Words words);
int config_command(Words words);
int env_command(Words words);
int estimate_memory_command(Words words);
int inspect_command(Words words);
int merge_weights_command(Words words);

// The launcher's helper processes. `run-ranks` starts `run-rank`, which starts the program.
int run_ranks_command(Words words);
int run_rank_command(Words words);

struct CommandLine {
  std::vector<std::string> operands;
  /// Values by name, such as "--optimizer". A switch has an empty value.
  std::map<std::string, std::string> flags;
};

/// For commands that take no config. A known flag that ends in "=" takes a value. Returns nothing
/// if it has printed the help.
std::optional<CommandLine> read_command_line(Words words, std::string_view help,
                                             const std::vector<std::string>& known);

}  // namespace accel::detail
