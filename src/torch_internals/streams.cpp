#include "torch_internals/streams.hpp"

#include <c10/core/impl/VirtualGuardImpl.h>

namespace accel::detail {

using c10::impl::VirtualGuardImpl;

void select_device(c10::Device device) { VirtualGuardImpl(device.type()).setDevice(device); }

c10::Stream current_stream(c10::Device device) {
  return VirtualGuardImpl(device.type()).getStream(device);
}

c10::Stream make_side_stream(c10::Device device) {
  return VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device, /*isHighPriority=*/true);
}

c10::Event mark(c10::Stream stream) {
  c10::Event event(stream.device_type());
  event.record(stream);
  return event;
}

void record_use(const at::Tensor& tensor, c10::Stream stream) {
  if (!tensor.has_storage()) return;
  VirtualGuardImpl(stream.device_type()).recordDataPtrOnStream(tensor.storage().data_ptr(), stream);
}

}  // namespace accel::detail
