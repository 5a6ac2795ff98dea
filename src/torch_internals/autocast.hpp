// This thread's autocast settings.
#pragma once

#include <c10/core/DeviceType.h>
#include <c10/core/ScalarType.h>

namespace accel::detail {

struct AutocastState {
  c10::DeviceType device = c10::kCPU;
  bool enabled = false;
  at::ScalarType dtype = at::kBFloat16;
  /// A weight is cast once rather than at each use. The copy does not follow later writes, so this
  /// is only for scopes within which no weight is updated.
  bool caches = false;
  /// The program has switched autocast off, for prepared models too.
  bool forbidden = false;

  static AutocastState current(c10::DeviceType device);
};

/// Sets the state until it is destroyed. Scopes need not end in reverse order: a temporary one can
/// end after a named one has begun in the same statement.
class AutocastScope {
 public:
  explicit AutocastScope(const AutocastState& state);
  AutocastScope(const AutocastScope&) = delete;
  AutocastScope& operator=(const AutocastScope&) = delete;
  ~AutocastScope();

 private:
  AutocastState outer_;
  bool caches_;
};

/// Switches autocast off for accel's own arithmetic, which may run inside the program's scope.
[[nodiscard]] AutocastScope suspend_autocast(c10::DeviceType device);

/// How many scopes have forbidden autocast so far, in all threads.
int64_t count_autocast_opt_outs();

/// Clears autocast's cache after an update, in case the program has enabled it through LibTorch.
void forget_cast_weights();

}  // namespace accel::detail
