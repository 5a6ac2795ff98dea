// Linear layers whose three products take 8-bit floats, each operand scaled by its own present
// maximum.
#pragma once

#include <ATen/core/Tensor.h>

#include "config/settings.hpp"

namespace accel::detail {

/// `input` times the transpose of `weight`, in `dtype`.
at::Tensor fp8_linear(const at::Tensor& input, const at::Tensor& weight, at::ScalarType dtype,
                      const Fp8Settings& settings);

/// Whether the device multiplies 8-bit floats itself. Any other rounds in the same way.
bool has_fp8_products(c10::Device device);

}  // namespace accel::detail
