#pragma once

#include <filesystem>

#include "config/config.hpp"

namespace accel::detail {

/// Reads a YAML or JSON file whose top level is the section at `root`.
void read_file_into(Config& config, const std::filesystem::path& path, std::string_view root,
                    Level level);

/// Where Accelerate keeps its default config. Empty if there is no home folder.
std::filesystem::path default_config_path(const Environment& environment);

}  // namespace accel::detail
