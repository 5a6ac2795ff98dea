#pragma once

namespace accel::detail {

/// While alive, SIGTERM and SIGUSR1 only set a flag, and call any handler that the program had. At
/// most one exists.
class StopSignals {
 public:
  StopSignals();
  StopSignals(const StopSignals&) = delete;
  StopSignals& operator=(const StopSignals&) = delete;
  /// After a signal it leaves the handlers, since another copy of that must not cut the exit short.
  ~StopSignals();

  [[nodiscard]] static bool has_come();
};

}  // namespace accel::detail
