#include "weights/device_move.hpp"

#include <ATen/ops/empty.h>

#include "torch_internals/storage_guard.hpp"
#include "torch_internals/tensors.hpp"
#include "weights/precision.hpp"

namespace accel::detail {

DeviceMove::DeviceMove(c10::Device device, const ModelTensors* model) : device_(device) {
  if (model != nullptr && !device.is_cpu()) aliased_ = find_aliased(*model);
}

void DeviceMove::operator()(const at::Tensor& tensor) {
  make_plain(tensor);
  if (tensor.device() == device_) return;
  replace_data(tensor, moved(tensor));
  if (at::Tensor& gradient = tensor.mutable_grad(); gradient.defined()) {
    gradient = gradient.to(device_);
  }
}

at::Tensor DeviceMove::moved(const at::Tensor& tensor) {
  if (!aliased_.contains(identity(tensor))) return untracked(tensor).to(device_);
  auto& [bytes, copy] = storages_[storage_identity(tensor)];
  if (!copy.defined()) {
    bytes = at::empty({0}, tensor.options().dtype(at::kByte)).set_(tensor.storage());
    copy = bytes.to(device_);
  }
  return at::empty({0}, tensor.options().device(device_))
      .set_(copy.storage(), tensor.storage_offset(), tensor.sizes(), tensor.strides());
}

}  // namespace accel::detail
