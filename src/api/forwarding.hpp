// The part of the facade that makes precision and BatchNorm follow the prepared models.
#pragma once

#include "api/runtime.hpp"

namespace accel::detail {

/// Also switches on what holds outside a prepared model's call. `runtime` must not move.
std::shared_ptr<const ForwardMode> make_forward_mode(Runtime& runtime);

/// Throws if a prepared model has computed `loss` without the mixed precision that was asked for,
/// as `net(x)` on the original module does. It looks at the first losses, and then ever more
/// rarely.
void require_mixed_precision(const Runtime& runtime, const at::Tensor& loss);

}  // namespace accel::detail
