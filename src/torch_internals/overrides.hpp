// Changes to single operators of LibTorch. Unlike an `Interceptor`, they cost the others nothing.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

namespace accel::detail {

struct BatchNormInputs {
  at::Tensor input;
  /// Each of these may be undefined.
  at::Tensor weight, bias, running_mean, running_var;
  double momentum = 0;
  double eps = 0;
};

using BatchNormOverride = std::optional<at::Tensor> (*)(const BatchNormInputs&);

/// From now on, all threads offer `replacement` each `batch_norm` that takes its statistics from
/// the batch, except the one inside `instance_norm`. LibTorch's own runs if it returns nothing.
void override_batch_norm(BatchNormOverride replacement);

/// While on, this thread's operators that refuse a mixture of 16-bit and float32 operands, such as
/// `mv` and `binary_cross_entropy`, convert them to float32 as `add` does.
void set_promoting_operands(bool promotes);

}  // namespace accel::detail
