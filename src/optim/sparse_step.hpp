// What LibTorch's optimizers need around a step in which some gradients are sparse.
#pragma once

#include <torch/optim/optimizer.h>

namespace accel::detail {

/// Coalesces sparse gradients, and gives SGD's momentum the layout of its weight's gradient. A
/// checkpoint holds it dense, and a tied weight's gradient may be sparse only in some steps.
void prepare_sparse_step(torch::optim::Optimizer& optimizer);

/// Runs the optimizer's own `step()` on the weights with a sparse gradient, if there are any.
void step_sparse_weights(torch::optim::Optimizer& optimizer);

}  // namespace accel::detail
