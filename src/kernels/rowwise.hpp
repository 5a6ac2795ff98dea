// Operators that work on each row of their inputs, fused into one pass forward and one backward.
// Each function returns nothing for operands that its kernel does not take.
#pragma once

#include <optional>

#include "kernels/kernel.hpp"
#include "kernels/loops/rows.hpp"

namespace accel::detail {

/// `cross_entropy` of a matrix and class indices, without class weights or smoothing.
std::optional<at::Tensor> fast_cross_entropy(const at::Tensor& logits, const at::Tensor& targets,
                                             int64_t reduction, int64_t ignore_index);

enum class Norm : std::uint8_t { Layer, Rms };

/// Over the last dim. The inputs are x, a weight and, for a layer norm, maybe a bias.
std::optional<at::Tensor> fast_norm(Norm norm, const Tensors& inputs, double eps);

std::optional<at::Tensor> fast_gelu(const at::Tensor& x, Gelu form);

/// `silu(gate) * up`.
std::optional<at::Tensor> fast_gate(const at::Tensor& gate, const at::Tensor& up);

/// The rotary embedding `x * cos + cat(-x[..., half:], x[..., :half]) * sin` of 4-D tensors.
std::optional<at::Tensor> fast_rotary(const at::Tensor& x, const at::Tensor& cos,
                                      const at::Tensor& sin);

}  // namespace accel::detail
