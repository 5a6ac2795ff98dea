#include "tuning/linear_layers.hpp"

#include <accel/exported_model.hpp>

#include <torch/nn/modules/linear.h>

#include <algorithm>

#include "graph/parts.hpp"
#include "rewrite/rewrite.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

std::map<std::string, std::shared_ptr<torch::nn::Module>> modules_by_path(
    const ModelTensors& model) {
  std::map<std::string, std::shared_ptr<torch::nn::Module>> modules;
  if (model.module == nullptr) return modules;
  modules[""] = const_cast<torch::nn::Module*>(model.module)->weak_from_this().lock();
  for (const auto& item : model.module->named_modules("", /*include_self=*/false))
    modules[item.key()] = item.value();
  return modules;
}

// Of a module from Python, only the name of its class is known.
bool is_linear(const torch::nn::Module* module, std::string_view type) {
  if (module != nullptr && dynamic_cast<const ExportedModule*>(module) == nullptr)
    return module->as<torch::nn::Linear>() != nullptr;
  return type.ends_with("Linear") || type.ends_with("Conv1D");
}

}  // namespace

std::vector<LinearLayer> find_linear_layers(const ModelTensors& model) {
  auto modules = modules_by_path(model);
  const std::map<std::string, at::Tensor> weights(model.parameters.begin(), model.parameters.end());
  std::map<void*, std::set<std::pair<void*, std::string>>> holders;
  for (const auto& [name, weight] : model.parameters) {
    const std::string path(parent_path(name));
    holders[identity(weight)].emplace(modules[path].get(), modules[path] ? "" : path);
  }
  std::map<std::string, std::string> classes;
  std::set<void*> seen;
  std::vector<LinearLayer> layers;
  for (const auto& [path, type] : model.modules) {
    classes[path] = type.substr(type.rfind('.') + 1);
    const auto& module = modules[path];
    const auto found = weights.find(path.empty() ? "weight" : path + ".weight");
    if (found == weights.end() || !is_linear(path.empty() ? model.module : module.get(), type) ||
        (module && !seen.insert(module.get()).second))
      continue;
    const at::Tensor& weight = found->second;
    // `LinearCall` could not tell the views of these.
    if (weight.is_view() || weight.is_inference()) continue;
    if (weight.dim() != 2 || !weight.is_floating_point() || weight.numel() == 0) continue;
    layers.push_back({.path = path,
                      .weight = weight,
                      .module = module,
                      .is_transposed = type.ends_with("Conv1D"),
                      .is_tied = holders.at(identity(weight)).size() > 1});
  }
  if (!layers.empty()) {
    layers.back().is_output = std::ranges::none_of(
        find_repeated_blocks(classes),
        [&](const std::string& block) { return is_inside(layers.back().path, block); });
  }
  return layers;
}

bool is_in_training(const std::weak_ptr<torch::nn::Module>& module) {
  const auto alive = module.lock();
  return alive ? alive->is_training() : at::GradMode::is_enabled();
}

std::optional<LinearCall> LinearCall::of(const HookedCall& call) {
  const std::string& name = call.handle().schema().name();
  const bool is_linear = name == "aten::linear";
  const bool adds = name == "aten::addmm";
  if ((!is_linear && !adds && name != "aten::mm" && name != "aten::matmul") || !is_in_forward())
    return std::nullopt;
  const auto arguments = call.arguments();
  if (adds && !(arguments[3].toScalar().equal(1) && arguments[4].toScalar().equal(1)))
    return std::nullopt;
  const auto operands = arguments.subspan(adds ? 1 : 0);
  const at::Tensor& matrix = operands[1].toTensor();
  if (matrix.dim() != 2 || matrix.layout() != at::kStrided) return std::nullopt;
  const at::Tensor weight = matrix.is_view() ? at::Tensor(matrix._base()) : matrix;
  const auto has_dim = [&](int64_t own, int64_t dim) {
    return matrix.size(own) == weight.size(dim) && matrix.stride(own) == weight.stride(dim);
  };
  if (weight.dim() != 2) return std::nullopt;
  const bool is_turned = !weight.is_same(matrix) && has_dim(0, 1) && has_dim(1, 0);
  if (!is_turned && !(has_dim(0, 0) && has_dim(1, 1))) return std::nullopt;
  LinearCall found{.input = operands.data(),
                   .matrix = &operands[1],
                   .takes_transposed = !is_linear,
                   .weight = weight,
                   .is_transposed = is_linear == is_turned};
  if (adds) found.bias = arguments[0].toTensor();
  if (is_linear && arguments[2].isTensor()) found.bias = arguments[2].toTensor();
  return found;
}

}  // namespace accel::detail
