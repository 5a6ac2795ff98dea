#pragma once

#include <accel/recompute.hpp>

#include <span>

namespace accel::detail {

struct RecomputePolicy {
  c10::Device device = c10::kCPU;
  bool enabled = true;
  /// Outermost regions that keep their activations, with all regions inside them.
  std::span<const int64_t> kept_segments{};
};

/// Calls `run`. If the policy says so and autograd is recording, the tensors that it saves are
/// dropped, and `replay` makes them again when backward first asks for one.
void run_region(const RecomputePolicy& policy, const std::vector<at::Tensor>& inputs,
                const std::function<void()>& run, Replay replay);

/// Whether a region that has yet to be recomputed has read the tensor.
bool is_needed_for_recomputation(const at::Tensor& tensor);

/// Makes this thread's next outermost region number 0. Inside a region it does nothing.
void restart_segments();

}  // namespace accel::detail
