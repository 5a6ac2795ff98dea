#pragma once

#include <filesystem>
#include <optional>

namespace accel::detail {

/// The CPU time that this process's control groups allow, in cores and rounded up: the least of its
/// own group and those above, in cgroup v1 or v2. `proc` describes the process.
std::optional<int> cpu_quota(const std::filesystem::path& proc = "/proc/self");

}  // namespace accel::detail
