// Checks the program against what a DeepSpeed file says of its optimizer, schedule and batches.
#pragma once

#include "api/runtime.hpp"

namespace accel::detail {

/// Throws if a newly prepared optimizer contradicts the file, and starts the file's schedule if it
/// gives its lengths. What shows only in training is checked after the optimizer's first update.
void follow_deepspeed_file(Runtime& runtime, ManagedOptimizer& optimizer);

}  // namespace accel::detail
