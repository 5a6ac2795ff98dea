// The per-weight state of LibTorch's optimizers.
#pragma once

#include <torch/optim/optimizer.h>

#include <vector>

namespace accel::detail {

/// Whether the class is exactly SGD, Adam, AdamW, Adagrad or RMSprop, since a subclass may step
/// differently, or says that it is element-wise too.
bool is_element_wise(const torch::optim::Optimizer& optimizer);

/// The defined tensors of the state of one of those five, each with one value per element of its
/// weight. Empty for other kinds of state.
std::vector<at::Tensor*> tensors_in(torch::optim::OptimizerParamState& state);

}  // namespace accel::detail
