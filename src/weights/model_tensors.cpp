#include <accel/detail/model_tensors.hpp>
#include <accel/exported_model.hpp>

#include <torch/csrc/jit/api/module.h>
#include <torch/nn/module.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/rnn.h>

#include "torch_internals/module_tensors.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

template <typename List>
NamedTensors from_script(const List& list) {
  NamedTensors tensors;
  for (const auto& item : list) {
    if (item.value.defined()) tensors.emplace_back(item.name, item.value);
  }
  return tensors;
}

// cuDNN wants a recurrent layer's weights in one block, and otherwise copies them in each call.
void flatten_recurrent_weights(torch::nn::Module& module) {
  if (auto* rnn = module.as<torch::nn::RNN>()) rnn->flatten_parameters();
  if (auto* gru = module.as<torch::nn::GRU>()) gru->flatten_parameters();
  if (auto* lstm = module.as<torch::nn::LSTM>()) lstm->flatten_parameters();
  for (const auto& child : module.children()) flatten_recurrent_weights(*child);
}

std::vector<void*> weight_identities(const torch::jit::Module& module) {
  std::vector<void*> found;
  for (const at::Tensor& weight : module.parameters()) found.push_back(identity(weight));
  return found;
}

void add_sparse_tables(const torch::nn::Module& module, std::vector<at::Tensor>& tables) {
  const auto* table = module.as<torch::nn::Embedding>();
  const auto* bags = module.as<torch::nn::EmbeddingBag>();
  if (table != nullptr && table->options.sparse()) tables.push_back(table->weight);
  if (bags != nullptr && bags->options.sparse()) tables.push_back(bags->weight);
  for (const auto& child : module.children()) add_sparse_tables(*child, tables);
}

// Scripting keeps an embedding's option as a constant of its class, and tracing in its graph.
bool is_sparse_table(const torch::jit::Module& module) {
  if (!module.hasattr("weight") || !module.attr("weight").isTensor()) return false;
  const auto is_true = [](const std::optional<c10::IValue>& flag) {
    return flag && flag->isBool() && flag->toBool();
  };
  if (is_true(module.type()->findConstant("sparse"))) return true;
  const auto forward = module.find_method("forward");
  if (!forward) return false;
  const auto nodes = forward->graph()->nodes();
  // NOLINTNEXTLINE(*-use-ranges): its iterators do not meet the concepts.
  return std::any_of(nodes.begin(), nodes.end(), [&](const torch::jit::Node* node) {
    const std::string_view name = node->kind().toQualString();
    return (name == "aten::embedding" || name == "aten::embedding_bag") &&
           is_true(torch::jit::toIValue(node->namedInput("sparse")));
  });
}

}  // namespace

std::string_view parent_path(std::string_view path) {
  const size_t dot = path.rfind('.');
  return path.substr(0, dot == std::string_view::npos ? 0 : dot);
}

NamedTensors ModelTensors::saved_buffers() const {
  NamedTensors saved = buffers();
  std::erase_if(saved, [&](const auto& buffer) {
    return std::ranges::count(unsaved_buffers, buffer.first) > 0;
  });
  return saved;
}

ModelTensors tensors_of(const torch::nn::Module& module) {
  std::vector<ModuleName> modules;
  NamedTensors parameters = module.named_parameters().pairs();
  NamedTensors buffers = module.named_buffers().pairs();
  std::vector<std::string> unsaved;
  std::vector<at::Tensor> tables;
  const auto add = [&](const std::string& path, const torch::nn::Module& part) {
    modules.push_back({.path = path, .type = part.name()});
    const auto* exported = dynamic_cast<const ExportedModule*>(&part);
    if (exported == nullptr) return;
    const std::string prefix = path.empty() ? "" : path + '.';
    for (const auto& [name, tied] : exported->tied_parameters)
      parameters.emplace_back(prefix + name, tied);
    for (const auto& [name, tied] : exported->tied_buffers)
      buffers.emplace_back(prefix + name, tied);
    for (const std::string& name : exported->unsaved_buffers) unsaved.push_back(prefix + name);
    std::ranges::copy(exported->sparse_tables, std::back_inserter(tables));
  };
  add("", module);
  for (const auto& item : module.named_modules("", /*include_self=*/false))
    add(item.key(), *item.value());
  add_sparse_tables(module, tables);
  return {.identity = &module,
          .parameters = std::move(parameters),
          .buffers = [buffers = std::move(buffers)] { return buffers; },
          .unsaved_buffers = std::move(unsaved),
          .modules = std::move(modules),
          .sparse_tables = std::move(tables),
          .after_move =
              [&module] { flatten_recurrent_weights(const_cast<torch::nn::Module&>(module)); },
          .module = &module,
          .rescan =
              [owner = module.weak_from_this().lock(), known = tensor_identities(module)] {
                const bool has_changed = owner && tensor_identities(*owner) != known;
                return has_changed ? std::make_unique<ModelTensors>(tensors_of(*owner)) : nullptr;
              }};
}

ModelTensors tensors_of(const torch::jit::Module& module) {
  std::vector<ModuleName> modules;
  std::vector<at::Tensor> tables;
  for (const auto& item : module.named_modules()) {
    modules.push_back({.path = item.name, .type = item.value.type()->str()});
    if (is_sparse_table(item.value)) tables.push_back(item.value.attr("weight").toTensor());
  }
  return {.identity = module._ivalue().get(),
          .parameters = from_script(module.named_parameters()),
          .buffers = [module] { return from_script(module.named_buffers()); },
          .modules = std::move(modules),
          .sparse_tables = std::move(tables),
          .rescan =
              [module, known = weight_identities(module)] {
                const bool has_changed = weight_identities(module) != known;
                return has_changed ? std::make_unique<ModelTensors>(tensors_of(module)) : nullptr;
              }};
}

}  // namespace accel::detail
