// A model's sparse tensors in files. Safetensors has no sparse type, and a graph's adjacency matrix
// can be far too large to make dense, so each is stored as the few dense tensors that it is made
// of.
#pragma once

#include <accel/detail/model_tensors.hpp>

#include "formats/tensor_bytes.hpp"

namespace accel::detail {

/// Its indices, values and size, each with what its entry adds to the tensor's name, such as
/// ".sparse_coo.indices".
NamedTensors split_sparse(const at::Tensor& sparse);

/// Replaces each such set of entries by one sparse tensor. Throws `Damage` for a malformed size.
StoredTensors join_sparse(StoredTensors stored);

}  // namespace accel::detail
