#include "optim/sparse_step.hpp"

#include <c10/util/ScopeExit.h>
#include <torch/optim/sgd.h>

#include <algorithm>

#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

bool has_sparse_gradient(const at::Tensor& weight) {
  return weight.grad().defined() && weight.grad().is_sparse();
}

void lay_out_momentum(at::Tensor& momentum, const at::Tensor& gradient) {
  if (!momentum.defined() || momentum.is_sparse() == gradient.is_sparse()) return;
  momentum = gradient.is_sparse() ? momentum.to_sparse(gradient.sparse_dim()) : momentum.to_dense();
}

}  // namespace

void prepare_sparse_step(torch::optim::Optimizer& optimizer) {
  const bool is_sgd = typeid(optimizer) == typeid(torch::optim::SGD);
  for (const auto& group : optimizer.param_groups()) {
    for (const at::Tensor& weight : group.params()) {
      // Otherwise a sparse momentum would gain entries in every step, without bound.
      if (has_sparse_gradient(weight)) weight.mutable_grad() = weight.grad().coalesce();
      if (!is_sgd || !weight.grad().defined()) continue;
      const auto state = optimizer.state().find(identity(weight));
      if (state == optimizer.state().end()) continue;
      lay_out_momentum(static_cast<torch::optim::SGDParamState&>(*state->second).momentum_buffer(),
                       weight.grad());
    }
  }
}

void step_sparse_weights(torch::optim::Optimizer& optimizer) {
  const auto has_any = [](const auto& group) {
    return std::ranges::any_of(group.params(), has_sparse_gradient);
  };
  if (std::ranges::none_of(optimizer.param_groups(), has_any)) return;
  std::vector<std::pair<at::Tensor, at::Tensor>> hidden;
  const auto show = c10::make_scope_exit([&] {
    for (auto& [weight, gradient] : hidden) weight.mutable_grad() = std::move(gradient);
  });
  for (const auto& group : optimizer.param_groups()) {
    for (const at::Tensor& weight : group.params()) {
      if (weight.grad().defined() && !has_sparse_gradient(weight))
        hidden.emplace_back(weight, std::exchange(weight.mutable_grad(), {}));
    }
  }
  optimizer.step();
}

}  // namespace accel::detail
