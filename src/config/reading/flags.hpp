#pragma once

#include <span>

#include "config/config.hpp"

namespace accel::detail {

/// A command line: flags, then a program with its own arguments.
struct Arguments {
  Config config;
  std::string config_file;
  std::string strategy_file;
  bool no_default_config = false;
  bool dry_run = false;
  bool help = false;
  std::vector<std::string> program;
};

/// The flags end at `--` or at the first word that is not one. A repeated flag's last value counts.
/// Throws for an unknown flag; errors in values are left in `config`.
Arguments parse_arguments(std::span<const std::string> words);

}  // namespace accel::detail
