#include "parallel/graph_plan.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "graph/parts.hpp"
#include "parallel/pipeline/schedule.hpp"
#include "parallel/pipeline/stages.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

// `names` has the weights that may be cut, by their identity.
void cut_exported_weights(GraphPlan& plan, CutRequest request,
                          const std::unordered_map<void*, std::string>& names) {
  for (const ProgramRunner* runner : {plan.state->training.get(), plan.state->evaluation.get()}) {
    request.weights.clear();
    for (const auto& [value, tensor] : runner->state()) {
      if (names.contains(identity(tensor))) request.weights[value] = names.at(identity(tensor));
    }
    request.decided_cuts = plan.graphs.emplace_back(plan_graph_cuts(runner->graph(), request)).cuts;
    for (const auto& [weight, name] : names) request.decided.insert(name);
  }
  for (const auto& [weight, name] : names) {
    if (plan.graphs[0].cuts.contains(name)) plan.cuts[weight] = plan.graphs[0].cuts.at(name);
  }
}

// A weight that a module outside also lists must stay whole for that module's code.
std::unordered_map<void*, std::string> name_own_weights(
    const ModelTensors& model, const std::string& prefix,
    const std::function<bool(const at::Tensor&)>& may_cut) {
  std::unordered_map<void*, std::string> names;
  for (const auto& [name, weight] : model.parameters) {
    if (may_cut(weight)) names.try_emplace(identity(weight), name);
  }
  for (const auto& [name, weight] : model.parameters) {
    if (!name.starts_with(prefix)) names.erase(identity(weight));
  }
  return names;
}

}  // namespace

GraphPlanner::GraphPlanner(ModuleClasses classes, std::string prefix, const Settings& settings,
                           ModulePatterns& patterns)
    : classes_(std::move(classes)),
      prefix_(std::move(prefix)),
      settings_(settings),
      patterns_(patterns),
      blocks_(find_repeated_blocks(classes_)) {}

CutRequest GraphPlanner::cut_request() const {
  const ModelParallelSettings& sizes = settings_.model_parallel;
  CutRequest request{.ranks = sizes.tensor_size,
                     .cuts_vocabulary = sizes.vocab_parallel_embedding,
                     .cuts_loss = sizes.vocab_parallel_loss};
  for (const auto& [pattern, style] : sizes.tensor_plan) {
    for (const std::string& module : modules_like(pattern)) request.styles[module] = style;
  }
  return request;
}

// Between blocks if there are enough, since few tensors cross there.
std::vector<std::string> GraphPlanner::choose_split_points(const Graph& graph) const {
  const ModelParallelSettings& sizes = settings_.model_parallel;
  if (!sizes.split_points.empty()) return find_split_points(map_keys(classes_), sizes, patterns_);
  const int64_t stages = sizes.pipeline_size * sizes.stages_per_rank;
  auto segments = find_segments(graph, blocks_);
  if (std::ssize(segments) < stages) segments = find_segments(graph, {});
  if (std::ssize(segments) < stages) return {};
  std::vector<int64_t> costs(segments.size());
  std::ranges::transform(segments, costs.begin(), &Segment::elements);
  std::vector<std::string> split_points;
  for (const int64_t begin : balance_stages(costs, stages)) {
    if (begin > 0) split_points.push_back(segments[begin].module);
  }
  return split_points;
}

std::set<std::string> GraphPlanner::choose_recomputed() const {
  const auto& named = settings_.recompute_modules;
  if (!settings_.activation_checkpointing.value_or(!named.empty())) return {};
  std::set<std::string> recomputed = named.empty() ? blocks_ : std::set<std::string>();
  for (const std::string& pattern : named) recomputed.merge(modules_like(pattern));
  return recomputed;
}

std::set<std::string> GraphPlanner::modules_like(const std::string& pattern) const {
  std::set<std::string> found;
  for (const auto& [path, type] : classes_) {
    if (!path.empty() && patterns_.matches(pattern, prefix_ + path)) found.insert(path);
  }
  return found;
}

void GraphPlan::apply(const std::shared_ptr<const TensorGroup>& group) const {
  if (state == nullptr) return;
  const std::array runners{state->training.get(), state->evaluation.get()};
  for (size_t index = 0; index < runners.size(); ++index) {
    ProgramRunner& runner = *runners.at(index);
    runner.change({.sliced = cuts.empty() ? nullptr
                                          : std::make_shared<const Graph>(add_exchanges(
                                                runner.graph(), graphs[index], group)),
                   .recomputed = recomputed});
  }
}

std::vector<GraphPlan> plan_exported(const ModelTensors& model, const Settings& settings,
                                     const std::function<bool(const at::Tensor&)>& may_cut,
                                     bool may_pipeline, ModulePatterns& patterns) {
  std::vector<GraphPlan> plans;
  const auto visit = [&](const std::string& path, const torch::nn::Module& module) {
    const auto* exported = module.as<ExportedModelImpl>();
    if (exported == nullptr ||
        std::ranges::count(plans, &state_of(*exported), &GraphPlan::state) > 0)
      return;
    GraphPlan plan{.state = &state_of(*exported), .prefix = path.empty() ? "" : path + '.'};
    const GraphPlanner planner(plan.state->program.classes, plan.prefix, settings, patterns);
    if (settings.model_parallel.tensor_size > 1)
      cut_exported_weights(plan, planner.cut_request(),
                           name_own_weights(model, plan.prefix, may_cut));
    if (settings.model_parallel.pipeline_size > 1 && may_pipeline && path.empty())
      plan.split_points = planner.choose_split_points(plan.state->training->graph());
    plan.recomputed = planner.choose_recomputed();
    plans.push_back(std::move(plan));
  };
  if (model.module == nullptr) return plans;
  visit("", *model.module);
  for (const auto& item : model.module->named_modules("", /*include_self=*/false))
    visit(item.key(), *item.value());
  return plans;
}

}  // namespace accel::detail
