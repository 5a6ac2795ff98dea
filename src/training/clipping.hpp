// Clipping of gradients that are the same on all ranks.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace accel::detail {

/// The gradients of these weights, each once even if a weight is listed twice.
std::vector<at::Tensor> gradients_of(const std::vector<at::Tensor>& weights);

/// The norm of all gradients together, as a scalar tensor.
at::Tensor total_norm(const std::vector<at::Tensor>& gradients, double order);

void clip_to_norm(const std::vector<at::Tensor>& gradients, const at::Tensor& norm, double limit);
void clip_to_value(const std::vector<at::Tensor>& gradients, double limit);

}  // namespace accel::detail
