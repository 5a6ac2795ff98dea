#include "torch_internals/kernels.hpp"

#include <ATen/Functions.h>

#include <map>

namespace accel::detail {
namespace {

template <typename Options, typename Kernel>
void run_adam(const Options& options, const FusedOperands& operands, int64_t step, Kernel kernel) {
  // The kernel only reads the step counts, so one tensor serves all weights.
  const auto count = at::full({}, step, operands.weights.front().options().dtype(at::kFloat));
  const auto [beta1, beta2] = options.betas();
  kernel(operands.weights, operands.gradients, operands.state[0], operands.state[1],
         operands.state[2], std::vector(operands.weights.size(), count), options.lr(), beta1, beta2,
         options.weight_decay(), options.eps(), options.amsgrad(), /*maximize=*/false);
}

}  // namespace

void fused_update(const torch::optim::SGDOptions& options, const FusedOperands& operands,
                  int64_t step) {
  at::_fused_sgd_(operands.weights, operands.gradients, operands.state[0], options.weight_decay(),
                  options.momentum(), options.lr(), options.dampening(), options.nesterov(),
                  /*maximize=*/false, /*is_first_step=*/step == 1 && !operands.state[0].empty());
}

void fused_update(const torch::optim::AdamOptions& options, const FusedOperands& operands,
                  int64_t step) {
  run_adam(options, operands, step, [](const auto&... args) { at::_fused_adam_(args...); });
}

void fused_update(const torch::optim::AdamWOptions& options, const FusedOperands& operands,
                  int64_t step) {
  run_adam(options, operands, step, [](const auto&... args) { at::_fused_adamw_(args...); });
}

std::vector<at::Tensor> norm_each(at::TensorList tensors, double order) {
  return at::_foreach_norm(tensors, order);
}

at::Tensor scale_and_check(at::TensorList tensors, double factor, c10::Device device) {
  auto found = at::zeros({}, at::dtype(at::kFloat).device(device));
  const auto multiplier = at::full_like(found, factor);
  std::map<at::ScalarType, std::vector<at::Tensor>> by_dtype;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.scalar_type() == at::kFloat || tensor.scalar_type() == at::kDouble) {
      by_dtype[tensor.scalar_type()].push_back(tensor);
    } else {
      found.add_(tensor.mul_(factor).isfinite().all().logical_not()).clamp_max_(1);
    }
  }
  for (const auto& [dtype, list] : by_dtype) {
    at::_amp_foreach_non_finite_check_and_unscale_(list, found, multiplier);
  }
  return found;
}

}  // namespace accel::detail
