#pragma once

#include <ATen/core/Tensor.h>

#include <thread>

namespace accel::detail {

/// The memory into which asynchronous saves copy. It is kept, because the first write to a page
/// takes several times as long as the copy itself.
class CopyMemory {
 public:
  /// For a GPU it is pinned.
  explicit CopyMemory(c10::Device device) : device_(device) {}

  /// Has a thread make those first writes.
  void expect(int64_t bytes);
  /// At least that many bytes. The last save must be over.
  const at::Tensor& take(int64_t bytes);

 private:
  c10::Device device_;
  at::Tensor memory_;
  std::jthread toucher_;
};

}  // namespace accel::detail
