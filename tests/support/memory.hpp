// This process's memory, in bytes.
#pragma once

#include <dlfcn.h>
#include <malloc.h>

#include <fstream>
#include <string>

namespace accel::tests {

/// A sanitizer replaces malloc, and holds freed memory back.
inline bool is_sanitized() { return dlsym(RTLD_DEFAULT, "__sanitizer_purge_allocator") != nullptr; }

#define REQUIRE_PLAIN_MALLOC() ACCEL_DETAIL_REQUIRE(!is_sanitized(), "a build without sanitizers")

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
