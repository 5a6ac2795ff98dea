#pragma once

#include <c10/core/ScalarType.h>

namespace accel::detail {

/// How many times as long a matrix product takes on this CPU in `dtype` as in float32. It is
/// measured, in a few milliseconds, because it depends on LibTorch's build as much as on the chip.
double slowdown_on_cpu(at::ScalarType dtype);

}  // namespace accel::detail
