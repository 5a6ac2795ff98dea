// What the option `debug` adds to a step. It is collective, and throws on all ranks.
#pragma once

#include "parallel/data/data_parallel.hpp"

namespace accel::detail {

/// After a reduction. Names the weight and rank where backward first made an infinity or NaN.
void require_finite_gradients(DataParallel& engine);

}  // namespace accel::detail
