// LibTorch's profiler, Kineto.
#pragma once

#include <ATen/record_function.h>
#include <c10/core/Device.h>

#include <filesystem>
#include <functional>
#include <string_view>

#include "base/phases.hpp"

namespace accel::detail {

struct ProfilerSettings {
  c10::Device device = c10::kCPU;
  bool records_shapes = false;
  bool records_memory = false;
};

/// Starts profiling all threads. Throws if a profiler is running.
void start_profiler(const ProfilerSettings& settings);
/// Call it on the thread that started the profiler. It stops, and then writes a Chrome trace over
/// the empty file that `make_file` returns, or throws.
void stop_profiler(const std::function<std::filesystem::path()>& make_file);

/// Counts its lifetime towards a phase, and shows in a trace as "accel::" and its name.
class Span {
 public:
  Span(Phase phase, std::string_view name);

 private:
  InPhase phase_;
  std::optional<at::RecordFunction> record_;
};

}  // namespace accel::detail
