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

/// Whether two tensors of one shape have the same memory order.
bool same_memory_order(const at::Tensor& left, const at::Tensor& right);

/// An alias that autograd ignores: writes to it do not bump `tensor`'s version.
at::Tensor untracked(const at::Tensor& tensor);

/// An `untracked` 1-D view of a range of a dense tensor's elements, in memory order.
at::Tensor flat_memory(const at::Tensor& tensor, Range part);

/// Returns a tensor over the start of `memory`, which it keeps alive. It has the shape, dtype
/// (unless one is given) and, if dense, strides of `like`. Unlike a view it has its own storage and
/// version, so saving it writes only its own elements.
at::Tensor place_in(const at::Tensor& memory, const at::Tensor& like,
                    std::optional<at::ScalarType> dtype = std::nullopt);

/// Whether another handle or a view reaches this tensor's storage.
bool is_referenced_elsewhere(const at::Tensor& tensor);

/// Moves the storage's contents to fresh memory. All handles and views follow.
void move_to_own_memory(const at::Tensor& tensor);

/// Equal for a tensor and all its views. Null for a tensor without storage, such as a sparse one.
const void* storage_identity(const at::Tensor& tensor);

/// True for an undefined tensor. On a GPU this makes the host wait.
bool is_all_finite(const at::Tensor& tensor);

/// Whether the gradient is undefined or all zeros. On a GPU this makes the host wait.
bool is_cleared(const at::Tensor& gradient);

/// Hashes the values, in memory order if dense. Equal in all processes of one program.
uint64_t digest(const at::Tensor& tensor);

/// Replaces a leaf's data, even with another dtype, and keeps its gradient.
void replace_data(const at::Tensor& leaf, const at::Tensor& data);

/// Autograd's count of in-place writes.
int64_t version(const at::Tensor& tensor);
void bump_version(const at::Tensor& tensor);
void set_version(const at::Tensor& tensor, int64_t version);

/// Tells whether a tensor has been written to, without keeping its memory alive.
class WriteWatch {
 public:
  explicit WriteWatch(const at::Tensor& tensor);
  [[nodiscard]] bool was_written() const;

 private:
  c10::VariableVersion counter_;
  uint32_t seen_ = 0;
};

}  // namespace accel::detail
