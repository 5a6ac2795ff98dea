// A common view of `torch::nn::Module` and TorchScript modules.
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

/// Returns the path of the module that holds `path`: "blocks.0" for "blocks.0.weight".
std::string_view parent_path(std::string_view path);

struct ModelTensors {
  const void* identity = nullptr;
  NamedTensors parameters;
  /// A function, because TorchScript code can assign new tensors to its buffers.
  std::function<NamedTensors()> buffers = [] { return NamedTensors(); };
  /// The names of the buffers that are no part of the state dict.
  std::vector<std::string> unsaved_buffers{};
  /// All modules, each listed before its submodules.
  std::vector<ModuleName> modules;
  /// The weights of `Embedding` and `EmbeddingBag` modules that ask for sparse gradients.
  std::vector<at::Tensor> sparse_tables{};
  /// Flattens the weights of recurrent layers, as `Module::to` does after it moves tensors.
  std::function<void()> after_move = [] {};
  /// Null for TorchScript.
  const torch::nn::Module* module = nullptr;
  /// Returns a new listing if the model has gained or lost tensors, or else null. The function
  /// keeps the module alive.
  std::function<std::unique_ptr<ModelTensors>()> rescan = [] { return nullptr; };

  /// The buffers of the state dict.
  [[nodiscard]] NamedTensors saved_buffers() const;
};

ModelTensors tensors_of(const torch::nn::Module& module);
ModelTensors tensors_of(const torch::jit::Module& module);

}  // namespace accel::detail
