#include "torch_internals/autocast.hpp"

#include <ATen/autocast_mode.h>

#include <algorithm>
#include <atomic>
#include <vector>

namespace accel::detail {
namespace {

thread_local std::vector<AutocastScope*> scopes;
thread_local bool is_forbidden = false;
std::atomic<int64_t> opt_outs = 0;

void apply(const AutocastState& state) {
  at::autocast::set_autocast_enabled(state.device, state.enabled);
  at::autocast::set_autocast_dtype(state.device, state.dtype);
  at::autocast::set_autocast_cache_enabled(state.caches);
  is_forbidden = state.forbidden;
}

}  // namespace

AutocastState AutocastState::current(c10::DeviceType device) {
  return {.device = device,
          .enabled = at::autocast::is_autocast_enabled(device),
          .dtype = at::autocast::get_autocast_dtype(device),
          .caches = at::autocast::is_autocast_cache_enabled(),
          .forbidden = is_forbidden};
}

AutocastScope::AutocastScope(const AutocastState& state)
    : outer_(AutocastState::current(state.device)), caches_(state.enabled && state.caches) {
  scopes.push_back(this);
  if (state.forbidden && !outer_.forbidden) ++opt_outs;
  if (caches_) forget_cast_weights();
  apply(state);
}

AutocastScope::~AutocastScope() {
  if (caches_) forget_cast_weights();
  const auto own = std::ranges::find(scopes, this);
  if (own == scopes.end()) return;  // It began on another thread.
  if (const auto inner = scopes.erase(own); inner != scopes.end()) {
    (*inner)->outer_ = outer_;
  } else {
    apply(outer_);
  }
}

AutocastScope suspend_autocast(c10::DeviceType device) {
  // The meta device has no autocast.
  AutocastState state = AutocastState::current(device == c10::kMeta ? c10::kCPU : device);
  state.enabled = false;
  return AutocastScope(state);
}

int64_t count_autocast_opt_outs() { return opt_outs; }

void forget_cast_weights() { at::autocast::clear_cache(); }

}  // namespace accel::detail
