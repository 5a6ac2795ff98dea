#include "checkpoint/adapter_files.hpp"

#include "checkpoint/model_files.hpp"
#include "checkpoint/state/weights.hpp"
#include "checkpoint/storage/exports.hpp"
#include "checkpoint/verification.hpp"
#include "tuning/adapter_config.hpp"
#include "tuning/adapter_plan.hpp"

namespace accel::detail {
namespace {

constexpr std::string_view adapter_weights_name = "adapter_model.safetensors";
constexpr std::string_view pickled_adapter_name = "adapter_model.bin";

}  // namespace

void save_adapter_files(const Parallelism& parallel, const ModelTensors& model, const Path& folder,
                        bool on_each_node) {
  constexpr std::string_view call = "save_adapter()";
  parallel.weights.job().world->require_same(
      fmt::format("{}, {} weights", call, model.parameters.size()),
      "Pass the same model on all ranks.");
  const auto plan = [&](Snapshot& snapshot) {
    const auto adapter = adapter_of(model, call);
    if (!adapter->is_enabled) fail("{} cannot run inside disable_adapter()", call);
    std::vector<StateTensor> tensors;
    for (const auto& [key, tensor] : adapter_tensors(model, *adapter))
      tensors.emplace_back(key, tensor, &parallel.weights);
    return std::vector<FileRecipe>{
        weights_file(std::string(adapter_weights_name), hold_tensors(tensors, snapshot),
                     Serialization::Safetensors),
        {.name = std::string(adapter_config_name),
         .write = [text = render_adapter_config(adapter->config)](const Sink& sink) {
           if (sink) sink(text);
         }}};
  };
  export_files(parallel,
               {.call = call,
                .folder = folder,
                .on_each_node = on_each_node,
                .plan = plan,
                .complete = [](const Stage& /*stage*/, const std::vector<ListedFile>& /*files*/) {
                  return std::set<std::string>();
                }});
}

void load_adapter_files(const ModelTensors& model, const Path& folder) {
  const Path whole = normal_folder(folder);
  const FolderView view(whole);
  if (!view.has(adapter_config_name))
    fail("load_adapter() needs a folder with an {}, and {} is none", adapter_config_name,
         shown(folder));
  AdapterPlan plan(model, read_adapter_config(view.locate(std::string(adapter_config_name))));
  const bool is_pickled = !view.has(adapter_weights_name) && view.has(pickled_adapter_name);
  const Path file = whole / (is_pickled ? pickled_adapter_name : adapter_weights_name);
  const StoredModel stored(file);
  const auto alone = make_single_communicator();
  run_checks(*alone, "load_adapter()", Readers(*alone, "load_adapter()", file),
             [&] { return stored.checks; });

  std::vector<StateTensor> tensors;
  for (const auto& [key, tensor] : plan.by_key()) tensors.emplace_back(key, tensor, nullptr);
  for (const auto& [key, tensor] : stored.tensors) {
    if (const at::Tensor base = plan.take_base(key); base.defined())
      tensors.emplace_back(key, base, nullptr);
  }
  Differences differences;
  const WeightLoad load(std::move(tensors), stored.tensors, differences);
  differences.require_none(
      fmt::format("{} does not match this model and its own {}", shown(file), adapter_config_name));
  plan.apply();
  load.apply();
}

}  // namespace accel::detail
