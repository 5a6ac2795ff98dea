#include "torch_internals/kernels.hpp"

#include <ATen/Functions.h>

#include <algorithm>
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

void multiply_each(at::TensorList tensors, const at::Tensor& factor) {
  if (tensors.empty()) return;
  const auto is_beside = [&](const at::Tensor& tensor) {
    return tensor.device() == factor.device();
  };
  if (!factor.is_cpu() && std::ranges::all_of(tensors, is_beside))
    return at::_foreach_mul_(tensors, factor);
  const auto on_host = factor.cpu();  // Any device takes that as a number.
  for (const at::Tensor& tensor : tensors) tensor.mul_(on_host);
}

at::Tensor scale_and_check(at::TensorList tensors, double factor, c10::Device device) {
  auto found = at::zeros({}, at::dtype(at::kFloat).device(device));
  std::map<std::pair<at::ScalarType, bool>, std::vector<at::Tensor>> kinds;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.scalar_type() == at::kFloat || tensor.scalar_type() == at::kDouble) {
      kinds[{tensor.scalar_type(), tensor.is_cpu()}].push_back(tensor);
    } else {
      found.add_(tensor.mul_(factor).isfinite().all().logical_not().to(device));
    }
  }
  for (const auto& [kind, list] : kinds) {
    auto own = at::zeros({}, found.options().device(list[0].device()));
    at::_amp_foreach_non_finite_check_and_unscale_(list, own, at::full_like(own, factor));
    found.add_(own.to(device));
  }
  return found.clamp_max_(1);
}

}  // namespace accel::detail
