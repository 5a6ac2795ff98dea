// Storage, identity and version counters of tensors.
#pragma once

#include <ATen/core/Tensor.h>

#include <string>

#include "base/integers.hpp"

namespace accel::detail {

/// Equal for all handles to one tensor. Also the key of an optimizer's state.
void* identity(const at::Tensor& tensor);

/// "float32[8, 128]"
std::string describe(const at::Tensor& tensor);
std::string dtype_name(at::ScalarType dtype);

/// Whether the elements fill one block of memory, in any order of dims.
bool is_dense(const at::Tensor& tensor);

/// Whether two tensors of one shape keep their elements in the same order.
bool same_memory_order(const at::Tensor& left, const at::Tensor& right);

/// The same memory, hidden from autograd: writing to it leaves `tensor`'s version as it is.
at::Tensor untracked(const at::Tensor& tensor);

/// Some of a dense tensor's elements, counted in memory order, as an untracked vector.
at::Tensor flat_memory(const at::Tensor& tensor, Range part);

/// A tensor with the shape, dtype and (if dense) strides of `like` over the start of `memory`,
/// which it keeps alive. Unlike a view it has its own storage and version, so saving it writes only
/// its own elements.
at::Tensor place_in(const at::Tensor& memory, const at::Tensor& like);

/// Whether another handle or a view reaches this tensor's storage.
bool is_referenced_elsewhere(const at::Tensor& tensor);

/// Moves the storage's contents to fresh memory. All handles and views follow.
void move_to_own_memory(const at::Tensor& tensor);

/// Counts in-place writes, as autograd does.
int64_t version(const at::Tensor& tensor);
void bump_version(const at::Tensor& tensor);

}  // namespace accel::detail
