#pragma once

#include <optional>

#include "kernels/kernel.hpp"
#include "kernels/loops/images.hpp"

namespace accel::detail {

/// `conv2d` of channels-last images as matrix products, with no groups or dilation. `bias` may be
/// undefined. Returns nothing for other operands, and for shapes at which LibTorch's is faster.
std::optional<at::Tensor> fast_convolution(const at::Tensor& x, const at::Tensor& weight,
                                           const at::Tensor& bias, Unfolding::Pair stride,
                                           Unfolding::Pair padding);

}  // namespace accel::detail
