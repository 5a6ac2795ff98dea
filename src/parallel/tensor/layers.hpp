// The loss of <accel/tensor_parallel.hpp>, given the tensor-parallel ranks.
#pragma once

#include <accel/tensor_parallel.hpp>

#include "parallel/tensor/exchanges.hpp"

namespace accel::detail {

/// `group` may be null if the logits are whole. If it `gathers`, they are made whole first.
at::Tensor parallel_cross_entropy(const std::shared_ptr<const TensorGroup>& group, bool gathers,
                                  const at::Tensor& logits, const at::Tensor& target,
                                  int64_t vocab_size,
                                  const torch::nn::functional::CrossEntropyFuncOptions& options);

}  // namespace accel::detail
