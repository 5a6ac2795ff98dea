// One step of the user's own SGD, Adam or AdamW on LibTorch's fused kernels. State stays in the
// optimizer, in its usual form, so `torch::save` and a plain `step()` keep working.
#pragma once

#include <torch/optim/optimizer.h>

#include <span>
#include <vector>

#include "base/integers.hpp"

namespace accel::detail {

/// One weight that has a gradient.
struct WeightUpdate {
  at::Tensor weight;
  at::Tensor gradient;
  /// The optimizer's own state tensors for it, which are undefined before the first step and must
  /// be zeros by the time of `apply_updates`.
  std::vector<at::Tensor*> state;
  size_t group = 0;
  int64_t step = 0;  ///< This step's number, from 1.
};

/// Whether the class is exactly SGD, Adam or AdamW. A subclass may step differently.
bool has_fused_kernel(const torch::optim::Optimizer& optimizer);

/// Whether the optimizer has a fused kernel, and all weights and gradients are dense and real. SGD
/// has none for 16-bit weights on a CPU, but may have sparse gradients beside the dense ones.
bool can_fuse(torch::optim::Optimizer& optimizer);

/// Counts a step in the optimizer's state and lists its work, in rounds. There is one round unless
/// a tied weight is listed several times, which LibTorch then updates as often. It leaves out
/// sparse gradients, which are for `step_sparse_weights`.
std::vector<std::vector<WeightUpdate>> begin_fused_step(torch::optim::Optimizer& optimizer);

/// Updates some elements, counted in memory order, of some of `updates`.
void apply_updates(torch::optim::Optimizer& optimizer, std::span<const WeightUpdate> updates,
                   std::span<const Piece> pieces);

/// Creates missing state and updates every element.
void apply_whole_updates(torch::optim::Optimizer& optimizer, std::span<const WeightUpdate> updates);

}  // namespace accel::detail
