#include "data/upload.hpp"

#include <c10/core/StreamGuard.h>

#include "torch_internals/streams.hpp"

namespace accel::detail {

Upload::Upload(c10::Device device) : device_(device) {
  if (!device.is_cpu()) stream_ = make_side_stream(device);
}

// Only a copy from pinned memory leaves the host free. LibTorch's pinned allocator does not reuse a
// block before the copies from it are done. The guard also selects the device, without which a
// worker's pinning would open a context on GPU 0.
void Upload::start(const Leaves& batch) const {
  if (!stream_) return;
  const c10::StreamGuard on_side(*stream_);
  for (at::Tensor* tensor : batch.tensors) {
    // Autograd would tie a gradient to this stream.
    if (!tensor->is_cpu() || tensor->layout() != at::kStrided || tensor->requires_grad()) continue;
    const at::Tensor dense =
        tensor->is_non_overlapping_and_dense() ? *tensor : tensor->contiguous();
    *tensor = dense.pin_memory().to(device_, /*non_blocking=*/true);
  }
}

void Upload::finish(const Leaves& batch) const {
  start(batch);
  for (at::Tensor* tensor : batch.tensors) *tensor = tensor->to(device_);
  if (!stream_) return;
  const c10::Stream user = current_stream(device_);
  mark(*stream_).block(user);
  for (const at::Tensor* tensor : batch.tensors) record_use(*tensor, user);
}

}  // namespace accel::detail
