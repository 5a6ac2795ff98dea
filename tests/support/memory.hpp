// This process's memory, in bytes.
#pragma once

#include <malloc.h>

#include <fstream>
#include <string>

namespace accel::tests {

/// What is allocated through malloc, as LibTorch's tensors are.
inline double heap_bytes() {
  const auto heap = mallinfo2();
  return static_cast<double>(heap.uordblks + heap.hblkhd);
}

/// A figure of /proc/self/status, such as "VmRSS:".
inline double status_bytes(std::string_view field) {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != field) {
  }
  double kibibytes = 0;
  status >> kibibytes;
  return kibibytes * 1024;
}

}  // namespace accel::tests
