#include "base/machine.hpp"

#include <fmt/format.h>
#include <sched.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <optional>
#include <set>
#include <string>
#include <thread>

#include "base/integers.hpp"

namespace accel::detail {
namespace {

std::optional<int> container_quota() {
  std::ifstream file("/sys/fs/cgroup/cpu.max");  // "max 100000" means no limit.
  int64_t quota = 0;
  int64_t period = 0;
  if (!(file >> quota >> period) || period <= 0) return std::nullopt;
  return static_cast<int>(divide_up(quota, period));
}

int count_cores(const cpu_set_t& allowed) {
  // Hardware threads of one core list the same siblings. A second thread per core slows matrix
  // multiplication down, so they count once.
  std::set<std::string> cores;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &allowed)) continue;
    std::string siblings = std::to_string(cpu);
    std::ifstream(
        fmt::format("/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", cpu)) >>
        siblings;
    cores.insert(siblings);
  }
  const auto count = static_cast<int>(cores.size());
  return std::max(1, std::min(count, container_quota().value_or(count)));
}

}  // namespace

int usable_cores() {
  cpu_set_t allowed;
  return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? count_cores(allowed) : 1;
}

int machine_cores() {
  // The kernel narrows a request for all CPUs to those of the container or batch job. A thread of
  // its own asks, so that this one's binding stays.
  int cores = 1;
  std::jthread([&cores] {
    cpu_set_t all;
    std::memset(&all, 0xff, sizeof all);
    sched_setaffinity(0, sizeof all, &all);
    cores = usable_cores();
  }).join();
  return cores;
}

}  // namespace accel::detail
