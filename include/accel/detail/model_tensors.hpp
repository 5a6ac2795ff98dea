// One view of the two kinds of module.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <string>
#include <string_view>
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

struct ModuleName {
  std::string path;  ///< Such as "blocks.0", and empty for the model itself.
  std::string type;  ///< The class, with its namespace.
};

/// The path of the module that holds a tensor or another module.
std::string_view parent_path(std::string_view path);

struct ModelTensors {
  const void* identity = nullptr;
  NamedTensors parameters;
  /// A function, because TorchScript code can assign new tensors to its buffers.
  std::function<NamedTensors()> buffers = [] { return NamedTensors(); };
  /// Each comes before those inside it.
  std::vector<ModuleName> modules;
  /// The weights of `Embedding` and `EmbeddingBag` modules that ask for sparse gradients.
  std::vector<at::Tensor> sparse_tables{};
  /// What `Module::to` does besides moving tensors.
  std::function<void()> after_move = [] {};
  /// Null for TorchScript.
  const torch::nn::Module* module = nullptr;
  /// The model as it now is, if it has gained or lost tensors. It keeps the module alive.
  std::function<std::unique_ptr<ModelTensors>()> rescan = [] { return nullptr; };
};

ModelTensors tensors_of(const torch::nn::Module& module);
ModelTensors tensors_of(const torch::jit::Module& module);

}  // namespace accel::detail
