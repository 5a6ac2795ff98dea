#include "base/machine.hpp"

#include <fmt/format.h>
#include <malloc.h>
#include <sched.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <map>
#include <memory>
#include <thread>
#include <vector>

#include "base/cpu_quota.hpp"
#include "base/integers.hpp"
#include "base/report.hpp"

namespace accel::detail {
namespace {

// The CPUs that this thread may run on, by physical core. A second hardware thread per core slows
// matrix multiplication down, so a core counts once.
std::vector<std::vector<int>> allowed_cores() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return {};
  std::map<int, std::vector<int>> by_first_sibling;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &allowed)) continue;
    int first = cpu;
    std::ifstream(
        fmt::format("/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", cpu)) >>
        first;
    by_first_sibling[first].push_back(cpu);
  }
  std::vector<std::vector<int>> cores;
  cores.reserve(by_first_sibling.size());
  for (auto& [first, cpus] : by_first_sibling) cores.push_back(std::move(cpus));
  return cores;
}

}  // namespace

int usable_cores() {
  const auto count = static_cast<int>(allowed_cores().size());
  return std::max(1, std::min(count, cpu_quota().value_or(count)));
}

void bind_to_share(int64_t index, int64_t parts) {
  const auto cores = allowed_cores();
  const int64_t count = std::ssize(cores);
  if (count == 0) fail("cannot find the cores to bind to");
  const Range own = even_part(count, std::min(count, parts), index % count);
  cpu_set_t chosen;
  CPU_ZERO(&chosen);
  for (int64_t core = own.begin; core < own.end; ++core) {
    for (const int cpu : cores[core]) CPU_SET(cpu, &chosen);
  }
  if (sched_setaffinity(0, sizeof chosen, &chosen) != 0) {
    fail("cannot bind to cores: {}", std::strerror(errno));
  }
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

void return_free_memory() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

void prefer_huge_pages(void* memory, int64_t bytes) {
  constexpr size_t page = size_t{2} << 20;
  auto room = static_cast<size_t>(bytes);
  if (std::align(page, page, memory, room) != nullptr)
    madvise(memory, room / page * page, MADV_HUGEPAGE);
}

}  // namespace accel::detail
