// Loading tensors that are not one dense block of memory: sparse ones, and those made by `expand`.
#pragma once

#include <ATen/core/Tensor.h>

#include "formats/tensor_bytes.hpp"

namespace accel::detail {

/// Reads a sparse tensor to the CPU, in its own layout. Throws `Damage` for invalid indices.
at::Tensor read_sparse(const StoredTensor& stored);
/// Reads a sparse tensor as the flat memory of a dense tensor with the strides `order`.
at::Tensor read_sparse_as_dense(const StoredTensor& stored, const Shape& order);

/// Whether a dim repeats one slice of memory, as after `expand`.
bool is_expanded(const at::Tensor& tensor);
/// False if `target` is expanded along a dim in which the dense `values`, of its shape, differ.
bool can_hold(const at::Tensor& target, const at::Tensor& values);
/// Like `target.copy_(values)`, but either may be sparse, and `target` may be expanded.
void assign_values(const at::Tensor& target, const at::Tensor& values);

}  // namespace accel::detail
