// What the option `debug` adds to a step. Both are collective, and throw on all ranks.
#pragma once

#include "parallel/data_parallel.hpp"

namespace accel::detail {

/// After a reduction. Names the weight and rank where backward first made an infinity or NaN.
void require_finite_gradients(DataParallel& engine);

/// After an update. Compares each weight, or shard, between the ranks that should all hold it.
void require_identical_replicas(DataParallel& engine);

}  // namespace accel::detail
