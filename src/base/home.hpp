#pragma once

#include <filesystem>

namespace accel::detail {

/// Replaces a leading "~" or "~user" by that home folder, as a shell does. Other paths stay.
std::filesystem::path expand_home(const std::filesystem::path& path);

}  // namespace accel::detail
