// Pipeline schedules, as data.
#pragma once

#include <accel/options.hpp>

#include <span>

namespace accel::detail {

struct Action {
  enum class Kind : std::uint8_t {
    Forward,
    Backward,
    SendOutput,
    ReceiveInput,
    SendGradient,
    ReceiveGradient,
    /// What a zero-bubble schedule's `Backward` has put off.
    WeightGradients,
  };
  Kind kind{};
  /// The acting rank's stage. Stage s is on rank s % ranks.
  int stage = 0;
  int micro_batch = 0;

  auto operator<=>(const Action&) const = default;
};

/// Each rank's actions, in order.
using Schedule = std::vector<std::vector<Action>>;

struct PipelineShape {
  PipelineSchedule order{};
  int ranks = 1;
  int stages_per_rank = 1;
  int micro_batches = 1;
  /// If false, there is no backward.
  bool trains = true;
  /// Whether a send returns before its receive has begun.
  bool buffers_sends = false;

  [[nodiscard]] bool splits_backward() const {
    return trains && (order == PipelineSchedule::ZBH1 || order == PipelineSchedule::ZBVPP);
  }
  bool operator==(const PipelineShape&) const = default;
};

Schedule plan_schedule(const PipelineShape& shape);

/// The rank at the other end of a send or receive.
int peer_of(const Action& transfer, int ranks);

/// Returns a schedule's duration, if a stage's forward takes 1 and transfers 0. The weights'
/// gradients take half of a backward. Empty if ranks would deadlock, receive the wrong message, or
/// compute without their input.
std::optional<double> simulate(const Schedule& schedule, const PipelineShape& shape,
                               double backward_time);

/// Splits layers into non-empty stages, minimising the largest cost. Returns each stage's first
/// layer.
std::vector<int64_t> balance_stages(std::span<const int64_t> costs, int64_t stages);

}  // namespace accel::detail
