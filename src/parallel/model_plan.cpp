#include "parallel/model_plan.hpp"

#include <c10/util/strides.h>

#include <algorithm>

#include "base/report.hpp"
#include "parallel/pipeline/stages.hpp"
#include "parallel/tensor/tensor_plan.hpp"
#include "torch_internals/tensors.hpp"
#include "tuning/adapter.hpp"
#include "weights/precision.hpp"

namespace accel::detail {
namespace {

void add_cut(Layout& layout, const Cut& cut) {
  layout.cut = cut;
  layout.strides = cut.dim == 1 ? std::vector<int64_t>{1, layout.sizes[0]}
                                : at::IntArrayRef(c10::contiguous_strides(layout.sizes)).vec();
}

// For each tensor, the pipeline ranks that use it.
std::unordered_map<void*, std::set<int>> find_users(const ModelTensors& model, const Splits& splits,
                                                    int pipeline_size) {
  std::unordered_map<void*, std::set<int>> users;
  for (const auto& [tensor, stages] : splits.stages) {
    for (const int stage : stages) users[tensor].insert(stage % pipeline_size);
  }
  for (const auto& [path, layer] : find_lora_layers(model)) {
    for (const at::Tensor& factor : layer->factors())
      users[identity(factor)] = users[identity(layer->weight())];
  }
  return users;
}

std::unordered_map<void*, bool> find_quantized(const ModelTensors& model,
                                               const std::unordered_set<void*>& aliased) {
  std::unordered_map<void*, bool> quantized;
  for (const LinearLayer& layer : find_linear_layers(model)) {
    if (!layer.weight.requires_grad() && !layer.is_output && !layer.is_tied &&
        !aliased.contains(identity(layer.weight)))
      quantized[identity(layer.weight)] = layer.is_transposed;
  }
  return quantized;
}

}  // namespace

bool ModelPlan::has_cuts() const {
  return std::ranges::any_of(layouts,
                             [](const auto& entry) { return entry.second.cut.has_value(); });
}

ModelPlanner::ModelPlanner(const WeightStore& store, const Settings& settings)
    : store_(store),
      settings_(settings),
      patterns_(settings),
      uses_low_precision_(low_precision(settings).has_value()) {
  if (settings.sharding.strategy == ShardingStrategy::NO_SHARD) return;
  using enum UnitPlanner::Gathering;
  const bool sends = store.sharding() != nullptr && store.sharding()->sends_units();
  units_.emplace(settings.sharding.units, sends ? ByMessage : FromSharedMemory);
}

// Autocast would keep its copies of gathered weights in the graph, which undoes the sharding.
std::optional<at::ScalarType> ModelPlanner::low_precision(const Settings& settings) {
  const bool arranges =
      settings.amp_level == AmpLevel::O2 || zero_stage(settings.sharding.strategy) == 3;
  return arranges && settings.amp_level != AmpLevel::O3 ? dtype_of(settings.mixed_precision)
                                                        : std::nullopt;
}

std::unordered_set<void*> find_uncuttable(const ModelTensors& model) {
  auto whole = find_aliased(model);
  for (const at::Tensor& table : model.sparse_tables) whole.insert(identity(table));
  return whole;
}

ModelPlan ModelPlanner::plan(const ModelTensors& model, const Chooser& is_new, Splits splits) {
  const Mesh& mesh = store_.job().state.mesh;
  const int pipeline_size = mesh.size(Axis::Pipeline);
  ModelPlan plan;
  static_cast<Splits&>(plan) = std::move(splits);
  const auto& cuts = plan.cuts;
  auto users = find_users(model, plan, pipeline_size);
  const auto aliased = find_aliased(model);
  if (settings_.quantize_frozen != Quantization::NO)
    plan.quantized = find_quantized(model, aliased);
  const auto low_precision =
      uses_low_precision_ ? find_low_precision_weights(model) : std::unordered_set<void*>();
  std::unordered_set<void*> seen;
  for (const auto& [name, weight] : model.parameters) {
    if (!seen.insert(identity(weight)).second) continue;
    if (low_precision.contains(identity(weight))) plan.low_precision.insert(name);
    Layout layout(weight, mesh);
    if (const auto cut = cuts.find(identity(weight)); cut != cuts.end())
      add_cut(layout, cut->second);
    if (const auto& stages = users[identity(weight)]; std::ssize(stages) < pipeline_size)
      layout.stages.assign(stages.begin(), stages.end());
    if (layout.is_model_parallel() && (!is_new(weight) || aliased.contains(identity(weight)))) {
      fail(
          "{} shares memory with another tensor or belongs to another prepared model, so tp_size "
          "or pp_size cannot split it. To tie two weights, register one tensor under both names.",
          name);
    }
    if (is_new(weight)) plan.layouts.emplace_back(name, std::move(layout));
  }
  // A model that is not pipelined may be called in the loss, which only the last stage computes.
  const int unlisted = plan.split_points.empty() ? pipeline_size - 1 : 0;
  for (const auto& [name, buffer] : model.buffers()) {
    const auto& stages = users[identity(buffer)];
    plan.buffer_stages[name] = stages.empty() ? unlisted : *stages.begin();
  }
  if (settings_.model_parallel.sequence_parallel &&
      std::ranges::any_of(plan.graphs, [](const GraphPlan& graph) { return !graph.cuts.empty(); }))
    whole_sequence_(
        "sequence_parallel acts only on accel's parallel layers, so each rank keeps all positions. "
        "To divide them in any model, use cp_size or sp_size");
  plan_units(model, plan);
  return plan;
}

Splits ModelPlanner::plan_splits(const ModelTensors& model, const Chooser& is_new,
                                 bool may_pipeline) {
  TensorPlan layers = plan_tensor_cuts(model.module, settings_.model_parallel);
  Splits splits;
  splits.cuts = std::move(layers.cuts);
  splits.sequence_dim = layers.sequence_dim;
  if (may_pipeline)
    splits.split_points = plan_stages(model.module, settings_.model_parallel, patterns_);
  const auto kept_whole = find_uncuttable(model);
  const auto may_cut = [&](const at::Tensor& weight) {
    return is_new(weight) && !kept_whole.contains(identity(weight));
  };
  splits.graphs = plan_exported(model, settings_, may_cut, may_pipeline, patterns_);
  for (const GraphPlan& exported : splits.graphs) {
    splits.cuts.insert(exported.cuts.begin(), exported.cuts.end());
    if (!exported.split_points.empty()) splits.split_points = exported.split_points;
  }
  int number = 0;
  for (const PipelineStage& stage : cut_into_stages(model.module, splits.split_points)) {
    for (const at::Tensor& tensor : stage.tensors) splits.stages[identity(tensor)].insert(number);
    ++number;
  }
  return splits;
}

GraphPlanner ModelPlanner::graph_planner(const ModelTensors& model) {
  ModuleClasses classes;
  // TorchScript numbers the classes of a model's blocks.
  for (const auto& [path, type] : model.modules) classes[path] = type.substr(type.rfind('.') + 1);
  return {std::move(classes), "", settings_, patterns_};
}

void ModelPlanner::plan_units(const ModelTensors& model, ModelPlan& plan) {
  if (!units_) return;
  // A shard's gradient is dense, and would not tell which rows of a sparse table were used.
  const auto unsharded = find_uncuttable(model);
  std::map<std::string_view, at::Tensor> tensors(model.parameters.begin(), model.parameters.end());
  std::unordered_map<void*, std::vector<std::string>> names;
  for (const auto& [name, weight] : model.parameters) names[identity(weight)].push_back(name);

  std::vector<size_t> candidates;
  std::vector<WeightOutline> outlines;
  for (size_t index = 0; index < plan.layouts.size(); ++index) {
    const auto& [name, layout] = plan.layouts[index];
    const at::Tensor& weight = tensors.at(name);
    if (!layout.is_here() || weight.numel() == 0 || unsharded.contains(identity(weight))) continue;
    if (plan.quantized.contains(identity(weight))) continue;
    if (!layout.is_model_parallel() && !is_dense(weight)) continue;
    candidates.push_back(index);
    outlines.push_back({.names = names.at(identity(weight)), .elements = layout.slice_elements()});
  }
  auto units = units_->plan(model.modules, outlines);
  if (store_.sharding() == nullptr) return;
  for (PlannedUnit& unit : units) {
    for (size_t& weight : unit.weights) weight = candidates[weight];
  }
  plan.units = std::move(units);
}

}  // namespace accel::detail
