// Clipping of gradients, whatever their layout.
#pragma once

#include <vector>

#include "weights/weight_store.hpp"

namespace accel::detail {

/// The gradients of these weights, each once even if a weight is listed twice.
std::vector<at::Tensor> gradients_of(const std::vector<at::Tensor>& weights);

/// This rank's elements of the gradients of some of the program's weights.
class GradientSet {
 public:
  GradientSet(const WeightStore& store, const std::vector<at::Tensor>& tensors);

  /// The norm of what this rank holds, as a scalar tensor.
  [[nodiscard]] at::Tensor local_norm(double order) const;
  /// The norm with each element counted once. Collective unless every rank holds all the weights
  /// whole.
  [[nodiscard]] at::Tensor norm(double order) const;

  void clip_to_norm(const at::Tensor& norm, double limit) const;
  /// Collective under sharding.
  void clip_to_value(double limit) const;

 private:
  const WeightStore& store_;
  size_t weights_;
  std::vector<at::Tensor> gradients_;
  /// Those of `gradients_` that no lower rank holds too.
  std::vector<at::Tensor> first_copies_;
  bool is_partial_ = false;
  /// The widest among the weights, which all ranks know even if they hold none of their elements.
  at::ScalarType dtype_ = at::kFloat;
};

}  // namespace accel::detail
