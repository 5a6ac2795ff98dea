// Weights of which several ranks of one model hold a copy: those that tensor parallelism does not
// cut, and those that are tied across pipeline stages. The copies get the mean of their gradients,
// since taking a mean twice changes nothing.
#pragma once

#include "weights/weight_store.hpp"

namespace accel::detail {

/// Collective. Runs `work`, in which each stage adds its own part to a tied weight's gradient. The
/// parts are scaled so that their mean over the stages is their sum.
void add_stage_gradients(WeightStore& store, const std::function<void()>& work);

/// Collective, after the data-parallel reduction.
void average_repeated_gradients(WeightStore& store);

/// In the order in which the sum of two gradients takes the later kind.
enum class GradientKind : std::uint8_t { None, Sparse, Dense };

/// Collective, after a `require_same`. For each weight, the kind of the ranks' gradients' sum.
std::vector<GradientKind> agree_on_gradient_kinds(Communicator& ranks, const WeightList& weights);

/// Collective, in a job without sharding or a pipeline. Averages one gradient over all ranks that
/// hold the same elements.
void average_at_once(const Groups& groups, Weight& weight);

}  // namespace accel::detail
