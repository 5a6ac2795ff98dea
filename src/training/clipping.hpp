// Clipping of gradients, whole or sharded.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "parallel/data/data_parallel.hpp"

namespace accel::detail {

/// The gradients of these weights, each once even if a weight is listed twice.
std::vector<at::Tensor> gradients_of(const std::vector<at::Tensor>& weights);

/// This rank's share of the gradients of some of the program's weights.
class GradientSet {
 public:
  GradientSet(DataParallel& engine, const std::vector<at::Tensor>& weights);

  /// The norm of what this rank holds, as a scalar tensor.
  [[nodiscard]] at::Tensor local_norm(double order) const;
  /// The norm with each element counted once. Collective if some weight is sharded or divided.
  [[nodiscard]] at::Tensor norm(double order) const;

  void clip_to_norm(const at::Tensor& norm, double limit) const;
  void clip_to_value(double limit) const;

 private:
  /// The same for a model that is divided along neither the pipeline nor the tensor axis.
  [[nodiscard]] at::Tensor undivided_norm(double order) const;

  DataParallel& engine_;
  std::vector<at::Tensor> weights_;
  std::vector<at::Tensor> whole_;
  std::vector<at::Tensor> shards_;
  /// The widest dtype of a sharded weight, which all ranks know even if their parts are empty.
  std::optional<at::ScalarType> shard_dtype_;
};

}  // namespace accel::detail
