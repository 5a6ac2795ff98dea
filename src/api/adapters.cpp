#include <accel/adapters.hpp>
#include <accel/saving.hpp>

#include "api/runtime.hpp"
#include "checkpoint/adapter_files.hpp"
#include "torch_internals/autocast.hpp"
#include "torch_internals/profiler.hpp"
#include "torch_internals/tensors.hpp"
#include "tuning/adapter_plan.hpp"

namespace accel::detail {
namespace {

// Null unless the model is prepared.
WeightStore* store_of(const ModelTensors& model) {
  const Runtime* runtime = live_runtime();
  if (runtime == nullptr) return nullptr;
  WeightStore& store = runtime->parallel->weights;
  const auto is_known = [&](const auto& entry) { return store.find(entry.second) != nullptr; };
  return std::ranges::any_of(model.parameters, is_known) ? &store : nullptr;
}

void require_unprepared(const ModelTensors& model, std::string_view call) {
  if (store_of(model) != nullptr)
    fail("{} must come before prepare(), and before the optimizer is made", call);
}

}  // namespace

void add_lora_to(const ModelTensors& model, const LoraConfig& config) {
  require_unprepared(model, "add_lora()");
  AdapterPlan(model, config).apply();
}

void load_adapter_into(const ModelTensors& model, const std::filesystem::path& folder) {
  require_unprepared(model, "load_adapter()");
  load_adapter_files(model, folder);
}

void merge_adapter_of(const ModelTensors& model) {
  constexpr std::string_view call = "merge_adapter()";
  if (!adapter_of(model, call)->is_enabled) fail("{} cannot run inside disable_adapter()", call);
  for (const LinearLayer& layer : find_linear_layers(model)) {
    if (!layer.is_tied || !LoraLayer::of(layer.weight)) continue;
    fail("{} would also change the module that shares the weight of {}. Use save_model().", call,
         layer.path);
  }
  WeightStore* store = store_of(model);
  if (store != nullptr) live_runtime()->checkpointer->wait();
  for (const auto& [path, layer] : find_lora_layers(model)) {
    const std::array tensors{layer->weight(), layer->factors()[0], layer->factors()[1]};
    std::optional<WholeWeights> whole;
    if (store != nullptr) whole.emplace(*store, tensors, /*with_gradients=*/false, call);
    tensors[0].detach().copy_(layer->merged(tensors[0], tensors[1], tensors[2]));
    if (whole) whole->keep_all();
    if (store != nullptr) store->find(tensors[0])->mark_as_trained();
    layer->detach();
  }
  forget_cast_weights();
}

Scope disable_adapter_of(const ModelTensors& model) {
  const auto adapter = adapter_of(model, "disable_adapter()");
  if (!adapter->is_enabled) return Scope([] {});
  // A first call inside the scope would lay out the originals in place of the trained values.
  const WeightStore* store = store_of(model);
  const auto owner = store != nullptr ? live_runtime()->parallel->models.all()
                                      : std::vector<std::shared_ptr<ManagedModel>>();
  for (const auto& prepared : owner) {
    if (prepared->traced && prepared->tensors.identity == model.identity) {
      NamedTensors saved;
      for (const auto& [name, original] : adapter->originals)
        saved.emplace_back(name, tensor_named(model, name));
      prepared->traced->place_now(saved);
    }
  }
  std::vector<std::pair<at::Tensor, at::Tensor>> trained;
  for (const auto& [name, original] : adapter->originals) {
    const at::Tensor tensor = tensor_named(model, name);
    if (!tensor.defined())
      fail("this model lacks {}. Pass the model that was given the adapter.", name);
    const auto layout = store != nullptr ? std::optional(store->layout_of(tensor)) : std::nullopt;
    if (layout && !layout->is_here()) continue;
    const at::Tensor own = layout && layout->cut ? layout->slice_of(original) : original.clone();
    trained.emplace_back(tensor, untracked(tensor));
    replace_data(tensor, own.to(tensor.device(), tensor.scalar_type()));
  }
  adapter->is_enabled = false;
  forget_cast_weights();
  return Scope([adapter, trained] {
    for (const auto& [tensor, values] : trained) replace_data(tensor, values);
    adapter->is_enabled = true;
    forget_cast_weights();
  });
}

void Saving::save_adapter_of(const ModelTensors& model, const std::filesystem::path& folder) {
  const Span span(Phase::Checkpoints, "save_adapter");
  wait_for_save();
  runtime().step->check_before_save("save_adapter()");
  save_adapter_files(*runtime().parallel, model, folder,
                     runtime().settings.checkpoints.save_on_each_node);
}

}  // namespace accel::detail
