// Tensors that hold no memory for now, such as sharded or deferred weights.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <string>

namespace accel::detail {

class Operation;

/// Stands in for the memory of one storage, which owns it. Operations on the storage's tensors and
/// their views come here. Access that bypasses the dispatcher, such as `data_ptr()` or
/// `torch::save`, throws LibTorch's error with the guard's message.
class StorageGuard : public std::enable_shared_from_this<StorageGuard> {
 public:
  explicit StorageGuard(std::string message) : message_(std::move(message)) {}
  StorageGuard(const StorageGuard&) = delete;
  StorageGuard& operator=(const StorageGuard&) = delete;
  virtual ~StorageGuard() = default;

  /// Makes the one storage that this guards, and a tensor over it. `strides` must be dense.
  at::Tensor make_tensor(at::IntArrayRef sizes, at::IntArrayRef strides,
                         const at::TensorOptions& options);

  /// May deal with an operation itself, and then returns true. Else the operation runs between
  /// `open` and `close`, with `keep_writes` after it if it wrote to the storage.
  virtual bool intercept(Operation& /*operation*/) { return false; }
  /// By default throws the message. `writes` tells whether the operation writes to any guarded
  /// storage, and so does the argument of `close`.
  virtual void open(bool writes);
  virtual void keep_writes() {}
  virtual void close(bool /*may_have_written*/) noexcept {}

  /// Gives a leaf over this storage plain memory and its exact values. By default throws.
  virtual void make_plain(const at::Tensor& leaf);

 protected:
  /// Points the storage at memory that it does not own, or with null at nothing again.
  void point_at(void* data) noexcept;
  /// Moves the memory of `values` into the storage, which then drops this guard. The caller must
  /// hold a reference to the guard.
  void adopt_memory_of(const at::Tensor& values);

 private:
  std::string message_;
  c10::StorageImpl* storage_ = nullptr;
};

/// The guard of a tensor's storage, or null for a plain tensor.
std::shared_ptr<StorageGuard> guard_of(const at::Tensor& tensor);

/// Calls its guard's `make_plain`, if it has one.
void make_plain(const at::Tensor& leaf);

/// Frees a storage's memory if it is still alive. From then on any access throws `message`.
void revoke(const c10::weak_intrusive_ptr<c10::StorageImpl>& storage, const std::string& message);

}  // namespace accel::detail
