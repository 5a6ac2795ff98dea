// Streams and events of any kind of GPU. None of these needs CUDA's headers.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>
#include <c10/core/Stream.h>

namespace accel::detail {

/// Makes it this thread's default.
void select_device(c10::Device device);

/// This thread's.
c10::Stream current_stream(c10::Device device);

/// From LibTorch's pool. These do not wait for the default stream by themselves.
c10::Stream make_side_stream(c10::Device device);

/// An event that follows all work that the stream has been given so far.
c10::Event mark(c10::Stream stream);

/// Keeps a tensor's memory, once it is freed, from being reused before `stream` has done the work
/// that it has by then. The allocator by itself only heeds the stream on which a tensor was made.
void record_use(const at::Tensor& tensor, c10::Stream stream);

}  // namespace accel::detail
