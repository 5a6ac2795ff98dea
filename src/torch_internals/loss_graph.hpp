// What a loss's autograd graph says about it.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <unordered_set>

namespace accel::detail {

struct TargetCount {
  /// What the sum was divided by: the targets that are not ignored, or their classes' weights.
  double count = 0;
  /// The count is not simply the number of targets.
  bool is_partial = false;
};

/// Set if the loss is the mean that `cross_entropy` or `nll_loss` returned for class indices. On a
/// GPU this makes the host wait.
std::optional<TargetCount> count_targets(const at::Tensor& loss);

/// Whether backward from `loss` would reach one of the leaves with these identities.
bool reaches_any(const at::Tensor& loss, const std::unordered_set<void*>& leaves);

}  // namespace accel::detail
