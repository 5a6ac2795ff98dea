// Streams and events of any kind of GPU. None of these needs CUDA's headers.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>
#include <c10/core/Stream.h>

namespace accel::detail {

/// Makes the device this thread's current one.
void select_device(c10::Device device);

c10::Stream current_stream(c10::Device device);

/// A high-priority stream from LibTorch's pool. It does not wait for the default stream by itself.
c10::Stream make_side_stream(c10::Device device);

/// An event that follows all work that the stream has been given so far.
c10::Event mark(c10::Stream stream);

/// Like `Tensor.record_stream`: once the tensor is freed, its memory is not reused before `stream`
/// has done the work that it has by then.
void record_use(const at::Tensor& tensor, c10::Stream stream);

}  // namespace accel::detail
