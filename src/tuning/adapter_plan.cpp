#include "tuning/adapter_plan.hpp"

#include <ATen/Functions.h>
#include <fmt/ranges.h>

#include <cmath>

#include "base/regex.hpp"
#include "base/report.hpp"
#include "base/text.hpp"
#include "graph/parts.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

constexpr std::string_view key_prefix = "base_model.model.";
constexpr int64_t most_rank = 1 << 16;

std::string peft_key(std::string_view name) { return fmt::format("{}{}", key_prefix, name); }

void add_factors(NamedTensors& tensors, const std::string& path,
                 const std::array<at::Tensor, 2>& factors) {
  tensors.emplace_back(peft_key(path + ".lora_A.weight"), factors[0]);
  tensors.emplace_back(peft_key(path + ".lora_B.weight"), factors[1]);
}

bool matches_whole(const std::string& pattern, const std::string& path) {
  if (const std::string problem = regex_problem(pattern); !problem.empty())
    fail("the adapter's pattern '{}' is no regular expression: {}", printable(pattern), problem);
  return !regex_groups(pattern, path).empty();
}

template <typename Value>
Value choose_by_pattern(const std::vector<std::pair<std::string, Value>>& patterns,
                        const std::string& path, Value usual) {
  for (const auto& [pattern, value] : patterns) {
    if (matches_whole(fmt::format("(.*\\.)?({})", pattern), path)) return value;
  }
  return usual;
}

bool is_named(const LoraConfig& config, const std::string& path) {
  if (!config.target_pattern.empty()) return matches_whole(config.target_pattern, path);
  return std::ranges::any_of(config.target_modules, [&](const std::string& name) {
    return path == name || path.ends_with('.' + name);
  });
}

}  // namespace

AdapterPlan::AdapterPlan(const ModelTensors& model, LoraConfig config)
    : model_(model), adapter_(std::make_shared<Adapter>(Adapter{.config = std::move(config)})) {
  const LoraConfig& own = adapter_->config;
  if (model.module == nullptr)
    fail("a TorchScript module cannot take an adapter. Export the model with torch.export.");
  if (!find_lora_layers(model).empty())
    fail("the model has an adapter already. Call merge_adapter() first, or build the model anew.");
  if (own.target_modules.empty() == own.target_pattern.empty())
    fail("an adapter needs either target_modules or a target_pattern");
  if (!(own.lora_dropout >= 0) || own.lora_dropout >= 1)
    fail("lora_dropout must be from 0 to below 1, not {}", own.lora_dropout);
  choose_saved();
  choose_targets();
}

bool AdapterPlan::is_saved(std::string_view path) const {
  return std::ranges::any_of(saved_modules_,
                             [&](const std::string& module) { return is_inside(path, module); });
}

void AdapterPlan::choose_saved() {
  for (const auto& [path, type] : model_.modules) {
    const auto is_its_end = [&](const std::string& name) { return path.ends_with(name); };
    if (!path.empty() && std::ranges::any_of(adapter_->config.modules_to_save, is_its_end))
      saved_modules_.push_back(path);
  }
  std::unordered_map<void*, std::string> first_names;
  for (const auto& list : {model_.parameters, model_.saved_buffers()}) {
    for (const auto& [name, tensor] : list) {
      const auto [first, is_new] = first_names.try_emplace(identity(tensor), name);
      if (!is_new && (is_saved(name) || is_saved(first->second))) {
        fail(
            "modules_to_save cannot train {} apart from {}, as PEFT would, since the model ties "
            "them. Untie them in the model.",
            name, first->second);
      }
      if (is_saved(name)) saved_.emplace_back(name, tensor);
    }
  }
}

void AdapterPlan::choose_targets() {
  LoraConfig& config = adapter_->config;
  const auto layers = find_linear_layers(model_);
  // PEFT knows the output layer only in transformers' models, so the file lists the layers.
  if (config.target_modules == std::vector<std::string>{"all-linear"}) {
    config.target_modules.clear();
    for (const LinearLayer& layer : layers) {
      if (!layer.is_output) config.target_modules.push_back(layer.path);
    }
  }
  std::set<std::string> names;
  for (const LinearLayer& layer : layers) {
    names.insert(layer.path.substr(layer.path.rfind('.') + 1));
    if (!layer.path.empty() && is_named(config, layer.path) && !is_saved(layer.path))
      add_target(layer);
  }
  for (const auto& [path, type] : model_.modules) {
    const at::Tensor weight =
        is_named(config, path) ? tensor_named(model_, path + ".weight") : at::Tensor();
    const auto has_it = [&](const Target& target) { return target.layer.weight.is_same(weight); };
    if (path.empty() || !is_named(config, path) || is_saved(path) ||
        std::ranges::any_of(targets_, has_it))
      continue;
    fail("the adapter targets {}, which is a {}. accel adapts only linear layers.", path, type);
  }
  if (targets_.empty()) {
    fail("the adapter targets none of the model's linear layers, whose names are: {}",
         printable(fmt::to_string(fmt::join(names, ", "))));
  }
}

void AdapterPlan::add_target(const LinearLayer& layer) {
  const LoraConfig& config = adapter_->config;
  const int64_t rank = choose_by_pattern(config.rank_pattern, layer.path, config.r);
  const double alpha = choose_by_pattern(config.alpha_pattern, layer.path, config.lora_alpha);
  if (rank < 1 || rank > most_rank || !std::isfinite(alpha)) {
    fail("the adapter gives {} the rank {} and the alpha {}, but needs a rank from 1 to {}",
         layer.path, rank, alpha, most_rank);
  }
  for (const LinearLayer& other :
       layer.is_tied ? find_linear_layers(model_) : std::vector<LinearLayer>()) {
    if (other.path != layer.path && other.weight.is_same(layer.weight))
      fail("the adapter cannot tell {} from {}, since they share a weight", layer.path, other.path);
  }
  const at::Tensor& weight = layer.weight;
  const int64_t inputs = weight.size(layer.is_transposed ? 0 : 1);
  const auto options = at::dtype(c10::promoteTypes(weight.scalar_type(), at::kFloat));
  const double bound = 1 / std::sqrt(inputs);
  const auto size = static_cast<double>(rank);
  targets_.push_back(
      {.layer = layer,
       .a = at::empty({rank, inputs}, options).uniform_(-bound, bound).to(weight.device()),
       .b = at::zeros({weight.numel() / inputs, rank}, options.device(weight.device())),
       .scale = alpha / (config.use_rslora ? std::sqrt(size) : size)});
}

NamedTensors AdapterPlan::by_key() const {
  NamedTensors tensors;
  for (const Target& target : targets_)
    add_factors(tensors, target.layer.path, {target.a, target.b});
  for (const auto& [name, tensor] : saved_) tensors.emplace_back(peft_key(name), tensor);
  return tensors;
}

// PEFT adds the embeddings and the output layer if it adapts or has resized them.
at::Tensor AdapterPlan::take_base(const std::string& key) {
  const auto parts = regex_groups(R"(base_model\.model\.(.*?)(?:\.base_layer)?(\.\w+))", key);
  const std::string name = parts.empty() ? "" : parts[1] + parts[2];
  at::Tensor tensor = is_saved(name) ? at::Tensor() : tensor_named(model_, name);
  if (tensor.defined()) adapter_->loaded_base.emplace_back(key, name);
  return tensor;
}

void AdapterPlan::apply() const {
  for (const auto& [name, tensor] : saved_)
    adapter_->originals.emplace_back(
        name, tensor.detach().to(at::kCPU, tensor.dtype(), false, /*copy=*/true));
  for (const auto& [name, weight] : model_.parameters) {
    weight.set_requires_grad(is_saved(name) && weight.is_floating_point());
    weight.mutable_grad().reset();
  }
  for (const auto& [layer, a, b, scale] : targets_) LoraLayer::attach(layer, adapter_, a, b, scale);
}

std::shared_ptr<Adapter> adapter_of(const ModelTensors& model, std::string_view call) {
  std::set<std::shared_ptr<Adapter>> adapters;
  for (const auto& [path, layer] : find_lora_layers(model)) adapters.insert(layer->adapter());
  if (adapters.size() != 1) {
    fail("{} needs the model that add_lora() or load_adapter() was given, but this has {} adapters",
         call, adapters.size());
  }
  return *adapters.begin();
}

NamedTensors adapter_tensors(const ModelTensors& model, const Adapter& adapter) {
  NamedTensors tensors;
  for (const auto& [path, layer] : find_lora_layers(model))
    add_factors(tensors, path, layer->factors());
  for (const auto& [name, original] : adapter.originals)
    tensors.emplace_back(peft_key(name), tensor_named(model, name));
  for (const auto& [key, name] : adapter.loaded_base)
    tensors.emplace_back(key, tensor_named(model, name));
  for (const auto& [key, tensor] : tensors) {
    if (!tensor.defined())
      fail("this model lacks the adapter's {}. Pass the model that was given the adapter.", key);
  }
  return tensors;
}

at::Tensor tensor_named(const ModelTensors& model, const std::string& name) {
  for (const auto& [own, tensor] : model.parameters) {
    if (own == name) return tensor;
  }
  for (const auto& [own, tensor] : model.buffers()) {
    if (own == name) return tensor;
  }
  return {};
}

}  // namespace accel::detail
