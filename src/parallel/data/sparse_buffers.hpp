// Buffers in a sparse layout, such as a graph's adjacency matrix. None is ever made dense.
#pragma once

#include <vector>

#include "parallel/data/buffers.hpp"

namespace accel::detail {

/// The indices, of which the compressed layouts have two, and then the values.
std::vector<at::Tensor> parts_of_sparse(const at::Tensor& sparse);
/// As `digest`, for any layout.
uint64_t digest_any_layout(const at::Tensor& tensor);
/// Gives `target` the indices and values of `source`, which has its layout and shape.
void assign_sparse(const at::Tensor& target, const at::Tensor& source);

/// Collective. As `copy_from_rank`, but some tensors may be sparse, with any number of entries.
void copy_any_layout_from_rank(Communicator& ranks, int root, std::vector<at::Tensor> tensors);

/// Collective. As `average_buffers`, for sparse ones. An entry that a rank lacks counts as 0.
void average_sparse_buffers(Communicator& ranks, const std::vector<at::Tensor>& buffers,
                            const BufferSources& sources);

}  // namespace accel::detail
