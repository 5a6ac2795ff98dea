// The embedding and the loss of <accel/tensor_parallel.hpp>, given the tensor-parallel ranks.
#pragma once

#include <accel/tensor_parallel.hpp>

#include "parallel/tensor/exchanges.hpp"

namespace accel::detail {

/// Collective. `embedding`, where each rank has an equal range of the table's rows.
at::Tensor embed_by_slice(const std::shared_ptr<const TensorGroup>& group, std::string_view layer,
                          const at::Tensor& rows, const at::Tensor& tokens, int64_t padding_index);

/// `group` may be null if the logits are whole. If it `gathers`, they are made whole first.
at::Tensor parallel_cross_entropy(const std::shared_ptr<const TensorGroup>& group, bool gathers,
                                  const at::Tensor& logits, const at::Tensor& target,
                                  int64_t vocab_size,
                                  const torch::nn::functional::CrossEntropyFuncOptions& options);

}  // namespace accel::detail
