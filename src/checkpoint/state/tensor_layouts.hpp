// Loading tensors that are not one dense block of memory: sparse ones, and those made by `expand`.
#pragma once

#include <ATen/core/Tensor.h>

#include "formats/tensor_bytes.hpp"

namespace accel::detail {

/// A stored tensor that is sparse, in its own layout, on the CPU. Throws `Damage` if its indices
/// do not fit its shape.
at::Tensor read_sparse(const StoredTensor& stored);
/// Its elements as a vector, in the memory order of a dense tensor with the strides `order`.
at::Tensor read_sparse_as_dense(const StoredTensor& stored, const Shape& order);

/// Whether a dim repeats one slice of memory, as after `expand`.
bool is_expanded(const at::Tensor& tensor);
/// False if `target` is expanded along a dim in which the dense `values`, of its shape, differ.
bool can_hold(const at::Tensor& target, const at::Tensor& values);
/// As `target.copy_(values)`, but either may be sparse, and `target` expanded if it `can_hold`
/// them.
void assign_values(const at::Tensor& target, const at::Tensor& values);

}  // namespace accel::detail
