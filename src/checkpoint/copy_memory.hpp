#pragma once

#include <ATen/core/Tensor.h>

#include <thread>

namespace accel::detail {

/// The host buffer into which asynchronous saves copy tensors. It is reused, because the first
/// write to a page takes several times as long as the copy itself.
class CopyMemory {
 public:
  /// The buffer is pinned if `device` is a GPU.
  explicit CopyMemory(c10::Device device) : device_(device) {}

  /// Allocates for a save of about `bytes`, and touches the pages on a background thread.
  void expect(int64_t bytes);
  /// Returns a buffer of at least `bytes`. The previous save must have finished.
  const at::Tensor& take(int64_t bytes);

 private:
  c10::Device device_;
  at::Tensor memory_;
  std::jthread toucher_;
};

}  // namespace accel::detail
