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
  };
  Kind kind{};
  /// This rank's. Stage s is on rank s modulo the number of ranks.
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

  bool operator==(const PipelineShape&) const = default;
};

Schedule plan_schedule(const PipelineShape& shape);

/// The rank at the other end of a send or receive.
int peer_of(const Action& transfer, int ranks);

/// How long a schedule takes if transfers take no time, and a stage's forward 1. Nothing if ranks
/// would wait for ever, take a message for another, or compute without their input.
std::optional<double> simulate(const Schedule& schedule, const PipelineShape& shape,
                               double backward_time);

/// Cuts layers of these costs into runs of at least one, so that the dearest is as cheap as can be.
/// Returns each run's first layer.
std::vector<int64_t> balance_stages(std::span<const int64_t> costs, int64_t stages);

}  // namespace accel::detail
