#pragma once

#include <malloc.h>

#include <algorithm>
#include <chrono>
#include <functional>
#include <vector>

inline double allocated_mebibytes() {
  const auto heap = mallinfo2();
  return static_cast<double>(heap.uordblks + heap.hblkhd) / (1 << 20);
}

/// The median time of `work`, after three untimed runs.
inline double median_milliseconds(int repeats, const std::function<void()>& work) {
  using Clock = std::chrono::steady_clock;
  std::vector<double> times;
  for (int run = -3; run < repeats; ++run) {
    const auto start = Clock::now();
    work();
    if (run >= 0)
      times.push_back(std::chrono::duration<double, std::milli>(Clock::now() - start).count());
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}
