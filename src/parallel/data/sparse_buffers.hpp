// Sparse buffers, such as a graph's adjacency matrix. None is ever made dense.
#pragma once

#include <vector>

#include "parallel/data/buffers.hpp"

namespace accel::detail {

/// Returns the indices (two tensors in a compressed layout), then the values.
std::vector<at::Tensor> parts_of_sparse(const at::Tensor& sparse);
/// Hashes a dense or sparse tensor.
uint64_t digest_any_layout(const at::Tensor& tensor);
/// Gives `target` the indices and values of `source`. Layout and shape must match.
void assign_sparse(const at::Tensor& target, const at::Tensor& source);

/// Collective. Broadcasts dense or sparse tensors. Ranks may differ in their number of entries.
void copy_any_layout_from_rank(Communicator& ranks, int root, std::vector<at::Tensor> tensors);

/// Collective. `average_buffers` for sparse buffers. A missing entry counts as 0.
void average_sparse_buffers(Communicator& ranks, const std::vector<at::Tensor>& buffers,
                            const BufferSources& sources);

}  // namespace accel::detail
