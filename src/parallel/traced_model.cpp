#include "parallel/traced_model.hpp"

#include <algorithm>

#include "base/console.hpp"
#include "base/fingerprint.hpp"
#include "base/machine.hpp"
#include "graph/fusion.hpp"
#include "graph/parts.hpp"
#include "graph/pattern.hpp"
#include "parallel/sequence/sequence_plan.hpp"
#include "parallel/tensor/slice_guard.hpp"
#include "torch_internals/autograd.hpp"
#include "torch_internals/tensors.hpp"
#include "trace/tidying.hpp"
#include "tuning/adapter.hpp"

namespace accel::detail {
namespace {

// Every rank has the batch, so no input has to pass between stages.
Graph with_local_inputs(Graph graph) {
  for (const ValueId input : graph.inputs) graph.values[input.index].is_state = true;
  return graph;
}

void for_each_state(const Trace& trace,
                    const std::function<void(ValueId, const at::Tensor&)>& visit) {
  for (size_t index = 0; index < trace.inputs.size(); ++index) {
    const ValueId value = trace.graph.inputs[index];
    if (trace.graph.values[value.index].is_state) visit(value, trace.inputs[index].toTensor());
  }
}

void require_same_graph(Communicator& ranks, const Trace& trace) {
  if (ranks.size() == 1) return;
  const WithoutInterceptors unseen;
  ranks.require_same(fmt::format("the model's forward(), {} operators with the digest {:016x}",
                                 trace.graph.nodes.size(),
                                 static_cast<uint64_t>(text_fingerprint(trace.signature))),
                     "Ranks that divide a model must call it on the same batch, and it must take "
                     "the same branches.");
}

}  // namespace

bool traces_to_capture(const Settings& settings, const AcceleratorState& state) {
  return settings.compile && !state.device.is_cpu() &&
         state.mesh.data_size() == state.num_processes && can_replace_engine();
}

TracedModel::TracedModel(const ModelTensors& tensors, WeightStore& store, const Settings& settings,
                         GraphPlanner planner)
    : tensors_(tensors),
      store_(store),
      settings_(settings),
      planner_(std::move(planner)),
      usual_request_(planner_.cut_request()),
      recomputed_(planner_.choose_recomputed()),
      tensor_group_(make_tensor_group(store.job())) {
  const auto& ranks = store.job().groups.context;
  context_group_ = std::make_shared<TensorGroup>(TensorGroup{ranks, ranks->rank(), ranks->size()});
  if (recomputed_.empty() && traces_to_capture(settings, store.job().state)) capture_.emplace();
}

void TracedModel::await_layout(std::unordered_set<void*> weights, std::unordered_set<void*> may_cut,
                               Splits splits, Place place) {
  unplaced_ = std::move(weights);
  may_cut_ = std::move(may_cut);
  splits_ = std::move(splits);
  place_ = std::move(place);
}

bool TracedModel::awaits(const at::Tensor& weight) const {
  return unplaced_.contains(identity(weight));
}

void TracedModel::keep_whole(const NamedTensors& weights) {
  for (const auto& [name, weight] : weights) may_cut_.erase(identity(weight));
}

void TracedModel::place_rest() {
  if (!awaits_layout()) return;
  Splits splits = std::exchange(splits_, {});
  splits.split_points.clear();
  splits.stages.clear();
  place_(std::exchange(unplaced_, {}), std::move(splits));
}

void TracedModel::place_now(const NamedTensors& tensors) {
  std::unordered_set<void*> weights;
  for (const auto& [name, tensor] : tensors) {
    if (unplaced_.erase(identity(tensor)) > 0) weights.insert(identity(tensor));
  }
  if (!weights.empty()) place_(weights, {});
}

bool TracedModel::is_optional() const {
  return !has_traced_cuts_ && context_group_->size == 1 && split_points_.empty() &&
         !awaits_layout();
}

bool TracedModel::has_traced_stages() const {
  return !split_points_.empty() || (awaits_layout() && settings_.model_parallel.pipeline_size > 1);
}

bool TracedModel::traces_call() const {
  bool has_cuts = false;
  for (const auto& [name, tensor] : tensors_.parameters) {
    const Weight* weight = store_.find(tensor);
    if (weight != nullptr && weight->is_summoned()) return false;
    has_cuts = has_cuts || (weight != nullptr && weight->layout().cut);
  }
  // It may still go into `pipeline_step`.
  if (has_traced_stages() && awaits_layout() && !at::GradMode::is_enabled()) return false;
  if (!is_optional()) return true;
  return (!recomputed_.empty() || capture_) && !has_given_up_ && !has_cuts &&
         at::GradMode::is_enabled();
}

bool TracedModel::takes_region() {
  if (capture_) capture_->give_up("it is recomputed");
  capture_.reset();
  if (is_optional() && settings_.recompute_modules.empty()) recomputed_.clear();
  return !is_optional() || !recomputed_.empty();
}

CutRequest TracedModel::request_for(const Trace& trace) const {
  CutRequest request = usual_request_;
  for_each_state(trace, [&](ValueId value, const at::Tensor& tensor) {
    const Weight* weight = store_.find(tensor);
    const std::string& name = trace.graph.values[value.index].name;
    const bool is_open = awaits(tensor) && may_cut_.contains(identity(tensor));
    if (weight == nullptr || (!is_open && !weight->layout().cut)) return;
    request.weights[value.index] = name;
    if (const auto& cut = weight->layout().cut) {
      request.decided.insert(name);
      request.decided_cuts[name] = *cut;
    }
  });
  return request;
}

void TracedModel::place_stages(const Graph& graph, const Trace& trace, Splits& splits) {
  // A Sequential's own stages stay, unless one begins with a module without weights.
  const auto is_called = [&](const std::string& module) {
    return std::ranges::any_of(graph.nodes,
                               [&](const Node& node) { return is_inside(node.module, module); });
  };
  if (splits.split_points.empty() || !std::ranges::all_of(splits.split_points, is_called))
    splits.split_points = planner_.choose_split_points(graph);
  if (splits.split_points.empty()) return;
  int number = 0;
  for (const Graph& stage : split_into_stages(with_local_inputs(graph), splits.split_points)) {
    const DataFlow flow(stage);
    for (size_t index = 0; index < trace.inputs.size(); ++index) {
      if (!trace.inputs[index].isTensor() || flow.users[stage.inputs[index].index].empty())
        continue;
      const at::Tensor& tensor = trace.inputs[index].toTensor();
      if (awaits(tensor) || store_.find(tensor) == nullptr)
        splits.stages[identity(tensor)].insert(number);
    }
    ++number;
  }
}

// If something interrupts forward(), each of its graphs lays out the weights that it is first to
// use.
void TracedModel::place(const Graph& graph, const Trace& trace, bool with_stages) {
  std::unordered_set<void*> weights;
  for_each_state(trace, [&](ValueId /*value*/, const at::Tensor& tensor) {
    if (!awaits(tensor)) return;
    weights.insert(identity(tensor));
    if (const auto layer = LoraLayer::of(tensor)) {
      for (const at::Tensor& factor : layer->factors()) weights.insert(identity(factor));
    }
  });
  if (weights.empty()) return;
  if (!trace.interruption || !splits_.cuts.empty()) weights = unplaced_;
  Splits splits = splits_;
  splits.stages.clear();
  with_stages ? place_stages(graph, trace, splits) : splits.split_points.clear();

  GraphPlan& plan = splits.graphs.emplace_back(GraphPlan{.recomputed = recomputed_});
  if (!may_cut_.empty()) {
    const GraphCuts& found = plan.graphs.emplace_back(plan_graph_cuts(graph, request_for(trace)));
    for_each_state(trace, [&](ValueId value, const at::Tensor& tensor) {
      const auto cut = found.cuts.find(graph.values[value.index].name);
      if (cut != found.cuts.end() && awaits(tensor)) plan.cuts[identity(tensor)] = cut->second;
    });
  }
  const auto cuts = plan.cuts;
  splits.cuts.insert(cuts.begin(), cuts.end());
  auto split_points = splits.split_points;
  place_(weights, std::move(splits));

  for_each_state(trace, [&](ValueId /*value*/, const at::Tensor& tensor) {
    if (cuts.contains(identity(tensor))) guard_slice(*store_.find(tensor));
  });
  std::erase_if(unplaced_, [&](void* weight) { return weights.contains(weight); });
  has_traced_cuts_ = has_traced_cuts_ || !cuts.empty();
  split_points_ = std::move(split_points);
}

void TracedModel::divide_positions(Divided& divided) {
  const auto plan = plan_sequence(divided.graph, context_group_);
  if (!plan) return;
  const ModelParallelSettings& sizes = settings_.model_parallel;
  if (settings_.print_plan && !has_divided_sequence_ && store_.job().state.process_index == 0) {
    write_line(
        stdout,
        fmt::format("accel: {} leaves rank 0 {} of {} positions, in {} of {} operators",
                    sizes.sequence_key(), plan->positions->own_count(), plan->positions->length(),
                    plan->steps.size(), divided.graph.nodes.size()));
  }
  using enum AttentionExchange;
  const auto of_keys = sizes.context_strategy == ContextCommStrategy::Alltoall ? Ring : Gather;
  divided.graph = divide_sequence(divided.graph, *plan, sizes.ulysses_size > 1 ? Heads : of_keys);
  has_divided_sequence_ = divided.divides_sequence = true;
}

// The order of the passes: context parallelism, tensor parallelism, stages, `compile`,
// recomputation.
std::shared_ptr<TracedModel::Divided> TracedModel::divide(const Trace& trace, bool with_stages) {
  constexpr size_t most_graphs = 16;
  const auto known = std::ranges::find(graphs_, trace.signature, &Divided::signature);
  if (known != graphs_.end()) {
    graphs_.splice(graphs_.begin(), graphs_, known);
    return graphs_.front();
  }
  auto divided = std::make_shared<Divided>(Divided{.signature = trace.signature});
  Graph& graph = divided->graph = with_modules(trace.graph);
  if (settings_.activation_checkpointing.value_or(true))
    divided->recomputed = modules_of_regions(graph, trace.regions);
  if (trace.regions.empty() || !settings_.recompute_modules.empty())
    divided->recomputed.insert(recomputed_.begin(), recomputed_.end());
  // Under autocast the two forms of a linear layer round differently.
  if (tensor_group_->size > 1 || context_group_->size > 1 || settings_.compile)
    graph = without_unused_calls(with_python_operators(std::move(graph)));
  if (awaits_layout()) place(graph, trace, with_stages);

  if (context_group_->size > 1) divide_positions(*divided);
  if (const CutRequest request = request_for(trace); !request.decided.empty()) {
    const Aliases aliases(graph);
    for (const auto& [value, name] : request.weights) {
      if (aliases.is_written({value}))
        fail("the model's forward() writes to {}, which tp_size has cut. Keep it whole by tp_plan.",
             name);
    }
    graph = add_exchanges(graph, plan_graph_cuts(graph, request), tensor_group_);
    divided->has_cuts = true;
  }
  if (with_stages && !split_points_.empty())
    divided->stages = split_into_stages(with_local_inputs(graph), split_points_);
  if (graphs_.size() == most_graphs) graphs_.pop_back();
  return graphs_.emplace_front(std::move(divided));
}

Values TracedModel::run_part(Divided& divided, int stage, Values inputs) {
  auto& interpreter = divided.interpreters[stage];
  if (!interpreter) {
    // Recomputed and exchanged tensors would leave holes in the heap that nothing fits.
    if ((!divided.recomputed.empty() || divided.divides_sequence) && !kept_memory_) {
      kept_memory_.emplace();
      return_free_memory();
    }
    Graph graph = stage < 0 ? divided.graph : divided.stages.at(stage);
    const c10::Device device = store_.job().state.device;
    if (settings_.compile && device.is_cpu()) graph = compiled(graph);
    interpreter = std::make_shared<const Interpreter>(
        std::make_shared<const Graph>(recompute_modules(graph, divided.recomputed)),
        Retargeting{.recorded_device = c10::DeviceTypeName(device.type(), /*lower_case=*/true),
                    .device = device},
        std::span<const std::string>());
  }
  const UsingSlices allowed;
  return capture_ ? capture_->run(interpreter, std::move(inputs))
                  : interpreter->run(std::move(inputs));
}

void TracedModel::give_up(std::string_view interruption) {
  if (capture_) {
    capture_->give_up(fmt::format("its forward() {}", interruption));
  } else if (store_.job().state.process_index == 0) {
    warn(
        fmt::format("the model runs without activation_checkpointing, since it cannot be traced: "
                    "its forward() {}. To recompute a block all the same, call it as "
                    "accel::checkpoint(block, x).",
                    interruption));
  }
  has_given_up_ = true;
  recomputed_.clear();
  graphs_.clear();
  capture_.reset();
}

Values TracedModel::run(Trace& trace) {
  bool has_weights = false;
  for_each_state(trace, [&](ValueId /*value*/, const at::Tensor& tensor) {
    has_weights = has_weights || store_.find(tensor) != nullptr;
  });
  if (trace.interruption && has_weights && is_optional()) give_up(*trace.interruption);
  if (trace.graph.nodes.empty()) return {};
  const auto divided = divide(trace, /*with_stages=*/false);
  if (divided->has_cuts) require_same_graph(*store_.job().groups.tensor, trace);
  if (divided->divides_sequence) require_same_graph(*store_.job().groups.context, trace);
  return run_part(*divided, -1, std::move(trace.inputs));
}

std::vector<PipelineStage> TracedModel::cut_into_stages(Trace trace) {
  require_same_graph(*store_.job().groups.model, trace);
  const auto divided = divide(trace, /*with_stages=*/true);
  if (divided->stages.empty()) {
    fail(
        "pp_size is {} and vpp_size {}, but the model has too few modules with weights for so many "
        "stages",
        settings_.model_parallel.pipeline_size, settings_.model_parallel.stages_per_rank);
  }
  const auto inputs = std::make_shared<const Values>(std::move(trace.inputs));
  std::vector<PipelineStage> stages;
  stages.reserve(divided->stages.size());
  for (int stage = 0; stage < std::ssize(divided->stages); ++stage) {
    stages.push_back({.run = [this, divided, inputs, stage](const StageValue& passed) {
      Values values = *inputs;
      if (stage > 0) std::ranges::copy(tensors_in(passed), std::back_inserter(values));
      std::vector<at::Tensor> outputs;
      for (const c10::IValue& value : run_part(*divided, stage, std::move(values)))
        outputs.push_back(value.toTensor());
      return stage + 1 == std::ssize(divided->stages) ? StageValue(outputs.at(0))
                                                      : StageValue(outputs);
    }});
  }
  return stages;
}

}  // namespace accel::detail
