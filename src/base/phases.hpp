// Timing marks, which add up where the training loop's time goes.
#pragma once

#include <array>
#include <chrono>
#include <cstdint>

namespace accel::detail {

enum class Phase : std::uint8_t { Data, Communication, Optimizer, Checkpoints };

/// The seconds spent in each phase so far, in the order of `Phase`.
using PhaseTimes = std::array<double, 4>;
PhaseTimes phase_times();

/// Counts its lifetime towards a phase, and not towards the enclosing one. Inside `Checkpoints`,
/// all time counts as `Checkpoints`.
class InPhase {
 public:
  explicit InPhase(Phase phase);
  InPhase(const InPhase&) = delete;
  InPhase& operator=(const InPhase&) = delete;
  ~InPhase();

 private:
  Phase phase_;
  InPhase* outer_;
  bool counts_;
  std::chrono::steady_clock::time_point since_;
};

/// Stops counting the calling thread, which runs in the background of the training loop.
void leave_thread_out_of_phases();

}  // namespace accel::detail
