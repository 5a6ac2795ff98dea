// LibTorch's private multi-tensor kernels.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/sgd.h>

#include <array>
#include <vector>

namespace accel::detail {

/// Lists of equal length, on one device and of one dtype. Every tensor must be contiguous: the
/// kernels are silently wrong otherwise. They do not bump version counters.
struct FusedOperands {
  std::vector<at::Tensor> weights;
  std::vector<at::Tensor> gradients;
  /// SGD: momentum. Adam: mean, variance and, with amsgrad, largest variance. The rest are empty.
  std::array<std::vector<at::Tensor>, 3> state;
};

/// `step` counts from 1. SGD only asks whether it is 1, when momentum starts as the gradient.
void fused_update(const torch::optim::SGDOptions& options, const FusedOperands& operands,
                  int64_t step);
void fused_update(const torch::optim::AdamOptions& options, const FusedOperands& operands,
                  int64_t step);
void fused_update(const torch::optim::AdamWOptions& options, const FusedOperands& operands,
                  int64_t step);

std::vector<at::Tensor> norm_each(at::TensorList tensors, double order);

/// Multiplies each tensor in place by a scalar tensor, which may be on another device.
void multiply_each(at::TensorList tensors, const at::Tensor& factor);

/// Multiplies dense tensors by `factor`. The result is a float32 scalar on
/// `device`: 1 if any element was infinite or NaN, and else 0.
at::Tensor scale_and_check(at::TensorList tensors, double factor, c10::Device device);

}  // namespace accel::detail
