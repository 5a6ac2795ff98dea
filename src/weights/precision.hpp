// Which weights are used in low precision. The program's tensor is always the float32 master.
#pragma once

#include <accel/detail/model_tensors.hpp>
#include <accel/options.hpp>

#include <ATen/core/Tensor.h>

#include <unordered_set>

#include "torch_internals/low_precision.hpp"

namespace accel::detail {

/// Converts the weights of `find_low_precision_weights`, as for `amp_level` o3.
void narrow_weights(const ModelTensors& model, at::ScalarType dtype);

/// Autocast's dtype, or nothing for `PrecisionType::NO`.
std::optional<at::ScalarType> dtype_of(PrecisionType precision);

/// Converts a model's trainable 16-bit weights to float32, in which small updates do not round
/// away. If there are any, its normalisation layers follow, whose tensors must agree in dtype.
void give_float32_masters(const ModelTensors& model);

/// The identities of the weights that can have a `LowPrecisionForm`: float32 ones with two dims or
/// more, outside normalisation layers, whose kernels need float32.
std::unordered_set<void*> find_low_precision_weights(const ModelTensors& model);

/// The identities of distinct parameters or buffers over the same memory, as `set_data` makes them.
/// Giving one of them other memory would untie them.
std::unordered_set<void*> find_aliased(const ModelTensors& model);

}  // namespace accel::detail
