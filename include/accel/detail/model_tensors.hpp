// One view of the two kinds of module.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

namespace torch::nn {
class Module;
}
namespace torch::jit {
struct Module;
}

namespace accel::detail {

using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

struct ModelTensors {
  const void* identity = nullptr;
  NamedTensors parameters;
  /// A function, because TorchScript code can assign new tensors to its buffers.
  std::function<NamedTensors()> buffers;
};

ModelTensors tensors_of(const torch::nn::Module& module);
ModelTensors tensors_of(const torch::jit::Module& module);

}  // namespace accel::detail
