#include "base/cpu_quota.hpp"

#include <algorithm>
#include <fstream>

#include "base/integers.hpp"
#include "base/text.hpp"

namespace accel::detail {
namespace {

std::optional<int> quota_of_group(const std::filesystem::path& group) {
  int64_t quota = 0;
  int64_t period = 0;
  std::ifstream(group / "cpu.max") >> quota >> period;  // No limit is "max" here, and -1 in v1.
  std::ifstream(group / "cpu.cfs_quota_us") >> quota;
  std::ifstream(group / "cpu.cfs_period_us") >> period;
  if (quota <= 0 || period <= 0) return std::nullopt;
  return static_cast<int>(divide_up(quota, period));
}

bool lists_cpu(std::string_view controllers) {
  return std::ranges::count(split(controllers, ','), "cpu") > 0;
}

// A line is "NUMBER:CONTROLLERS:PATH", and v2's names no controller.
std::filesystem::path own_group(const std::filesystem::path& proc, bool is_v2) {
  std::ifstream groups(proc / "cgroup");
  for (std::string line; std::getline(groups, line);) {
    const size_t begin = line.find(':') + 1;
    const size_t end = line.find(':', begin);
    const std::string controllers = line.substr(begin, end - begin);
    if (is_v2 ? controllers.empty() : lists_cpu(controllers)) return line.substr(end + 1);
  }
  return {};
}

}  // namespace

std::optional<int> cpu_quota(const std::filesystem::path& proc) {
  std::optional<int> least;
  const auto count = [&](const std::filesystem::path& group) {
    if (const auto quota = quota_of_group(group)) least = std::min(*quota, least.value_or(*quota));
  };
  std::ifstream mounts(proc / "mountinfo");
  for (std::string line; std::getline(mounts, line);) {
    // "ID PARENT DEVICE ROOT MOUNT_POINT ... TYPE SOURCE OPTIONS"
    const auto fields = split(line, ' ');
    if (fields.size() < 8) continue;
    const std::string& type = fields[fields.size() - 3];
    if (type != "cgroup2" && (type != "cgroup" || !lists_cpu(fields.back()))) continue;
    std::filesystem::path group = fields[4];
    count(group);
    // A container may see only its own part of the hierarchy, which begins at ROOT.
    for (const auto& step : own_group(proc, type == "cgroup2").lexically_relative(fields[3])) {
      if (step == "..") break;
      count(group /= step);
    }
  }
  return least;
}

}  // namespace accel::detail
