#pragma once

#include <cstdint>
#include <functional>

#include "training/training_step.hpp"

namespace accel::detail {

/// Collective. See `Accelerator::find_executable_batch_size`.
int64_t search_batch_size(TrainingStep& step, const std::function<void(int64_t)>& work,
                          int64_t first);

}  // namespace accel::detail
