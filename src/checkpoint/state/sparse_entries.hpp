// Stores a sparse tensor as its dense indices, values and size. Safetensors has no sparse type, and
// a graph's adjacency matrix can be far too large to make dense.
#pragma once

#include <accel/detail/model_tensors.hpp>

#include "formats/tensor_bytes.hpp"

namespace accel::detail {

/// Returns the indices, values and size, each under a suffix such as ".sparse_coo.indices".
NamedTensors split_sparse(const at::Tensor& sparse);

/// Turns the entries of `split_sparse` back into sparse tensors. Throws `Damage` for a bad size.
StoredTensors join_sparse(StoredTensors stored);

}  // namespace accel::detail
