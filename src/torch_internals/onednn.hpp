// LibTorch's own copy of oneDNN, which it does not use for float32 products.
#pragma once

#include <ATen/core/Tensor.h>

namespace accel::detail {

/// False if LibTorch lacks it, or the program has switched it off.
bool can_use_onednn();

/// `left @ right`, without autograd.
at::Tensor multiply_by_onednn(const at::Tensor& left, const at::Tensor& right);

}  // namespace accel::detail
