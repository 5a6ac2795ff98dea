#pragma once

#include "api/runtime.hpp"

namespace accel::detail {

/// From now on, ranks draw their own numbers in a model's call and while they hold a batch.
void start_randomness(const Runtime& runtime);
void stop_randomness();

}  // namespace accel::detail
