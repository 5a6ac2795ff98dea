#include "torch_internals/profiler.hpp"

#include <torch/csrc/autograd/profiler_kineto.h>

#include <atomic>
#include <cstdlib>

#include "base/report.hpp"
#include "base/text.hpp"

namespace accel::detail {
namespace {

std::atomic<bool> is_profiling = false;

}  // namespace

void start_profiler(const ProfilerSettings& settings) {
  using namespace torch::profiler::impl;
  if (is_profiling || profilerEnabled())
    fail("profile() cannot start, since a profiler is running");
  // Kineto reports each of its stages unless it finds this.
  setenv("KINETO_LOG_LEVEL", "6", /*overwrite=*/0);
  ProfilerConfig config(ProfilerState::KINETO, settings.records_shapes, settings.records_memory);
  config.experimental_config.profile_all_threads = true;
  std::set activities{ActivityType::CPU};
  if (settings.device.is_cuda()) activities.insert(ActivityType::CUDA);
  torch::autograd::profiler::prepareProfiler(config, activities);
  torch::autograd::profiler::enableProfiler(config, activities);
  is_profiling = true;
}

void stop_profiler(const std::function<std::filesystem::path()>& make_file) {
  is_profiling = false;
  const auto result = torch::autograd::profiler::disableProfiler();
  const std::filesystem::path trace = make_file();
  result->save(trace);
  // Kineto only logs its failures.
  std::error_code ignored;
  if (is_regular_file(trace, ignored) && file_size(trace) > 0) return;
  std::filesystem::remove(trace, ignored);
  fail("cannot write {}", printable(trace.string()));
}

Span::Span(Phase phase, std::string_view name) : phase_(phase) {
  if (!at::hasCallbacks()) return;
  record_.emplace(at::RecordScope::USER_SCOPE);
  if (record_->isActive()) record_->before(fmt::format("accel::{}", name));
}

}  // namespace accel::detail
