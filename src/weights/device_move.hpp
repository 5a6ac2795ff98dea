#pragma once

#include <accel/detail/model_tensors.hpp>

#include <unordered_map>
#include <unordered_set>

namespace accel::detail {

/// Puts tensors on a device one at a time, so that a model that is being sharded is never whole
/// there. Each stays the same tensor to the program and its optimizers.
class DeviceMove {
 public:
  /// Those of the model's tensors that share memory will do so on the device too.
  explicit DeviceMove(c10::Device device, const ModelTensors* model = nullptr);

  /// Moves the tensor. One from `init_empty_weights` gets its values first.
  void operator()(const at::Tensor& tensor);

 private:
  at::Tensor moved(const at::Tensor& tensor);

  c10::Device device_;
  std::unordered_set<void*> aliased_;
  /// For each shared storage: its bytes, which keep its address in use, and their copy on the
  /// device.
  std::unordered_map<const void*, std::pair<at::Tensor, at::Tensor>> storages_;
};

}  // namespace accel::detail
