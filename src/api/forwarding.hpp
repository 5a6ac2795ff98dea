// The part of the facade that makes precision and BatchNorm follow the prepared models.
#pragma once

#include "api/runtime.hpp"

namespace accel::detail {

/// Chooses the rewrites for prepared models, and switches on those that also apply outside their
/// calls. `runtime` must not move.
void set_up_rewrites(Runtime& runtime);

/// Throws if a prepared model has computed `loss` without the mixed precision that was asked for,
/// as `net(x)` on the original module does. It looks at the first losses, and then ever more
/// rarely.
void require_mixed_precision(Runtime& runtime, const at::Tensor& loss);

}  // namespace accel::detail
