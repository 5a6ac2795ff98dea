#pragma once

#include <ATen/core/Tensor.h>

namespace accel::detail {

/// A copy that, where the allocator allows it, shares the memory until either side is written to.
at::Tensor lazy_copy(const at::Tensor& tensor);

/// Ends that sharing. LibTorch refuses to do it inside a parallel loop.
void own_memory(const at::Tensor& tensor);

}  // namespace accel::detail
