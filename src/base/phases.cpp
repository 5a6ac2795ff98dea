#include "base/phases.hpp"

#include <algorithm>
#include <atomic>

namespace accel::detail {
namespace {

// A GPU's backward runs on autograd's thread, while the loop's own waits for it.
std::array<std::atomic<int64_t>, std::tuple_size_v<PhaseTimes>> phase_nanoseconds;
thread_local InPhase* innermost_phase = nullptr;
thread_local bool is_beside_loop = false;

}  // namespace

PhaseTimes phase_times() {
  PhaseTimes times{};
  std::ranges::transform(phase_nanoseconds, times.begin(),
                         [](const auto& count) { return static_cast<double>(count.load()) / 1e9; });
  return times;
}

InPhase::InPhase(Phase phase)
    : phase_(phase),
      outer_(innermost_phase),
      counts_(!is_beside_loop && (outer_ == nullptr || (outer_->phase_ != phase &&
                                                        outer_->phase_ != Phase::Checkpoints))) {
  if (!counts_) return;
  innermost_phase = this;
  since_ = std::chrono::steady_clock::now();
}

InPhase::~InPhase() {
  if (!counts_) return;
  const std::chrono::nanoseconds spent = std::chrono::steady_clock::now() - since_;
  phase_nanoseconds[static_cast<size_t>(phase_)] += spent.count();
  if (outer_ != nullptr) outer_->since_ += spent;
  innermost_phase = outer_;
}

void leave_thread_out_of_phases() { is_beside_loop = true; }

}  // namespace accel::detail
