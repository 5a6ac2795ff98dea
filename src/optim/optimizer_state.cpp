#include "optim/optimizer_state.hpp"

#include <accel/sharding.hpp>

#include <torch/optim.h>

#include "optim/fused_step.hpp"

namespace accel::detail {

using namespace torch::optim;

bool is_element_wise(const Optimizer& optimizer) {
  return has_fused_kernel(optimizer) || typeid(optimizer) == typeid(Adagrad) ||
         typeid(optimizer) == typeid(RMSprop) ||
         dynamic_cast<const ElementWiseOptimizer*>(&optimizer) != nullptr;
}

std::vector<at::Tensor*> tensors_in(OptimizerParamState& state) {
  std::vector<at::Tensor*> tensors;
  if (auto* sgd = dynamic_cast<SGDParamState*>(&state)) {
    tensors = {&sgd->momentum_buffer()};
  } else if (auto* adam = dynamic_cast<AdamParamState*>(&state)) {
    tensors = {&adam->exp_avg(), &adam->exp_avg_sq(), &adam->max_exp_avg_sq()};
  } else if (auto* adamw = dynamic_cast<AdamWParamState*>(&state)) {
    tensors = {&adamw->exp_avg(), &adamw->exp_avg_sq(), &adamw->max_exp_avg_sq()};
  } else if (auto* adagrad = dynamic_cast<AdagradParamState*>(&state)) {
    tensors = {&adagrad->sum()};
  } else if (auto* rmsprop = dynamic_cast<RMSpropParamState*>(&state)) {
    tensors = {&rmsprop->square_avg(), &rmsprop->momentum_buffer(), &rmsprop->grad_avg()};
  }
  std::erase_if(tensors, [](const at::Tensor* tensor) { return !tensor->defined(); });
  return tensors;
}

}  // namespace accel::detail
