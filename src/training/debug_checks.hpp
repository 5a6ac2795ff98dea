// What the option `debug` adds to a step.
#pragma once

#include "weights/weight_store.hpp"

namespace accel::detail {

/// From now on, notes each weight to which backward gives an infinity or NaN.
void watch_for_bad_gradients(WeightStore& store);

/// Collective, after a reduction over `ranks`. Throws on all of them if a gradient is not finite,
/// and names the weight and rank where backward first made it so.
void require_finite_gradients(WeightStore& store, Communicator& ranks);

}  // namespace accel::detail
