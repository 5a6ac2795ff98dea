#pragma once

#include <optional>

#include "kernels/kernel.hpp"

namespace accel::detail {

/// `batch_norm` in training mode, with what follows it in a residual network.
struct BatchNormCall {
  at::Tensor x, weight, bias;
  /// Both may be undefined.
  at::Tensor running_mean, running_var;
  double momentum = 0, eps = 0;
  /// If defined, it is added to the result.
  at::Tensor residual{};
  /// Whether a ReLU comes last.
  bool rectifies = false;
};

/// Returns nothing, and changes nothing, unless the channels come last in the memory of `x`.
std::optional<at::Tensor> fast_batch_norm(const BatchNormCall& call);

}  // namespace accel::detail
