#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <span>
#include <vector>

namespace accel::detail {

/// Takes the weights' gradients of matrix products and convolutions out of one backward, which then
/// reaches its inputs sooner. A weight that the graph uses twice is left in.
class LateWeightGradients {
 public:
  /// The backward from `outputs` must come next, with `retain_graph`. It still frees all but what
  /// `run` needs. The gradients of `inputs` are not put off.
  LateWeightGradients(std::span<const at::Tensor> outputs, std::span<const at::Tensor> inputs);

  /// Adds what was put off to the weights' gradients.
  void run();

 private:
  struct Product;
  std::vector<std::shared_ptr<Product>> products_;
};

}  // namespace accel::detail
