#pragma once

namespace accel::detail {

/// While alive, SIGTERM and SIGUSR1 only set a flag, and call any handler that the program had. At
/// most one exists.
class StopSignals {
 public:
  StopSignals();
  StopSignals(const StopSignals&) = delete;
  StopSignals& operator=(const StopSignals&) = delete;
  /// Restores the program's handlers, unless a signal came: a second one must not cut the exit
  /// short.
  ~StopSignals();

  /// Whether SIGTERM or SIGUSR1 has arrived.
  [[nodiscard]] static bool has_come();
};

}  // namespace accel::detail
