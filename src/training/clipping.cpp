#include "training/clipping.hpp"

#include <ATen/Functions.h>

#include <unordered_set>

#include "torch_internals/kernels.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {

std::vector<at::Tensor> gradients_of(const std::vector<at::Tensor>& weights) {
  std::vector<at::Tensor> gradients;
  std::unordered_set<void*> seen;
  for (const at::Tensor& weight : weights) {
    if (!weight.grad().defined() || !seen.insert(identity(weight)).second) continue;
    at::Tensor& gradient = weight.mutable_grad();
    if (gradient.is_sparse()) gradient = gradient.coalesce();
    const auto values = gradient.is_sparse() ? gradient.detach().values() : gradient.detach();
    if (values.numel() > 0) gradients.push_back(values);
  }
  return gradients;
}

at::Tensor total_norm(const std::vector<at::Tensor>& gradients, double order) {
  if (gradients.empty()) return at::zeros({});
  // The norm of 16-bit gradients can overflow their dtype.
  std::vector<at::Tensor> wide;
  wide.reserve(gradients.size());
  for (const auto& gradient : gradients) {
    wide.push_back(gradient.element_size() == 2 ? gradient.to(at::kFloat) : gradient);
  }
  return at::linalg_vector_norm(at::stack(norm_each(wide, order)), order);
}

void clip_to_norm(const std::vector<at::Tensor>& gradients, const at::Tensor& norm, double limit) {
  constexpr double epsilon = 1e-6;  // As in LibTorch.
  const auto factor = (norm + epsilon).reciprocal_().mul_(limit).clamp_max_(1);
  // On the CPU, reading the factor costs nothing and usually saves a pass over all gradients.
  if (factor.is_cpu() && factor.item<double>() == 1) return;
  for (const auto& gradient : gradients) gradient.mul_(factor);
}

void clip_to_value(const std::vector<at::Tensor>& gradients, double limit) {
  for (const auto& gradient : gradients) gradient.clamp_(-limit, limit);
}

}  // namespace accel::detail
