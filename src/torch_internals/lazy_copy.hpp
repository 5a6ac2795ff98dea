#pragma once

#include <ATen/core/Tensor.h>

namespace accel::detail {

/// A copy that, where the allocator allows it, shares the memory until either side is written to.
at::Tensor lazy_copy(const at::Tensor& tensor);

/// Gives a lazy copy its own memory now, since LibTorch refuses to do so inside a parallel loop.
void own_memory(const at::Tensor& tensor);

}  // namespace accel::detail
