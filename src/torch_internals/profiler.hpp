// LibTorch's profiler, Kineto.
#pragma once

#include <ATen/record_function.h>
#include <c10/core/Device.h>

#include <filesystem>
#include <string_view>

#include "base/phases.hpp"

namespace accel::detail {

struct ProfilerSettings {
  c10::Device device = c10::kCPU;
  bool records_shapes = false;
  bool records_memory = false;
};

/// Covers all threads. Throws if a profiler is running.
void start_profiler(const ProfilerSettings& settings);
/// On the thread that started it. Writes a Chrome trace, or throws.
void stop_profiler(const std::filesystem::path& trace);

/// Counts its lifetime towards a phase, and shows in a trace as "accel::" and its name.
class Span {
 public:
  Span(Phase phase, std::string_view name);

 private:
  InPhase phase_;
  std::optional<at::RecordFunction> record_;
};

}  // namespace accel::detail
