#include "parallel/exported_plan.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "graph/parts.hpp"
#include "parallel/pipeline/schedule.hpp"
#include "parallel/pipeline/stages.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

class ExportedPlanner {
 public:
  ExportedPlanner(ExportedState& state, std::string prefix, const Settings& settings,
                  ModulePatterns& patterns)
      : plan{.state = &state, .prefix = std::move(prefix)},
        settings_(settings),
        patterns_(patterns),
        classes_(state.program.classes),
        blocks_(find_repeated_blocks(classes_)) {}

  // `names` has the weights that may be cut, by their identity.
  void cut_tensors(const std::unordered_map<void*, std::string>& names) {
    const ModelParallelSettings& sizes = settings_.model_parallel;
    CutRequest request{.ranks = sizes.tensor_size,
                       .cuts_vocabulary = sizes.vocab_parallel_embedding};
    for (const auto& [pattern, style] : sizes.tensor_plan) {
      for (const std::string& module : modules_like(pattern)) request.styles[module] = style;
    }
    for (const ProgramRunner* runner : {plan.state->training.get(), plan.state->evaluation.get()}) {
      request.weights.clear();
      for (const auto& [value, tensor] : runner->state()) {
        if (names.contains(identity(tensor))) request.weights[value] = names.at(identity(tensor));
      }
      request.fixed_cuts = plan.graphs.emplace_back(plan_graph_cuts(runner->graph(), request)).cuts;
    }
    for (const auto& [weight, name] : names) {
      if (plan.graphs[0].cuts.contains(name)) plan.cuts[weight] = plan.graphs[0].cuts.at(name);
    }
  }

  // Between blocks if there are enough, since few tensors cross there.
  void cut_stages() {
    const ModelParallelSettings& sizes = settings_.model_parallel;
    if (!sizes.split_points.empty()) {
      plan.split_points = find_split_points(map_keys(classes_), sizes, patterns_);
      return;
    }
    const int64_t stages = sizes.pipeline_size * sizes.stages_per_rank;
    auto segments = find_segments(plan.state->training->graph(), blocks_);
    if (std::ssize(segments) < stages) segments = find_segments(plan.state->training->graph(), {});
    if (std::ssize(segments) < stages) return;
    std::vector<int64_t> costs(segments.size());
    std::ranges::transform(segments, costs.begin(), &Segment::elements);
    for (const int64_t begin : balance_stages(costs, stages)) {
      if (begin > 0) plan.split_points.push_back(segments[begin].module);
    }
  }

  void choose_recomputed() {
    const auto& named = settings_.recompute_modules;
    if (!settings_.activation_checkpointing.value_or(!named.empty())) return;
    if (named.empty()) plan.recomputed = blocks_;
    for (const std::string& pattern : named) plan.recomputed.merge(modules_like(pattern));
  }

  ExportedPlan plan;

 private:
  std::set<std::string> modules_like(const std::string& pattern) {
    std::set<std::string> found;
    for (const auto& [path, type] : classes_) {
      if (!path.empty() && patterns_.matches(pattern, plan.prefix + path)) found.insert(path);
    }
    return found;
  }

  const Settings& settings_;
  ModulePatterns& patterns_;
  const ModuleClasses& classes_;
  std::set<std::string> blocks_;
};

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

void ExportedPlan::apply(const std::shared_ptr<const TensorGroup>& group) const {
  const std::array runners{state->training.get(), state->evaluation.get()};
  for (size_t index = 0; index < runners.size(); ++index) {
    ProgramRunner& runner = *runners.at(index);
    runner.change({.sliced = cuts.empty() ? nullptr
                                          : std::make_shared<const Graph>(add_exchanges(
                                                runner.graph(), graphs[index], group)),
                   .recomputed = recomputed});
  }
}

std::vector<ExportedPlan> plan_exported(const ModelTensors& model, const Settings& settings,
                                        const std::function<bool(const at::Tensor&)>& may_cut,
                                        bool may_pipeline, ModulePatterns& patterns) {
  std::vector<ExportedPlan> plans;
  const auto visit = [&](const std::string& path, const torch::nn::Module& module) {
    const auto* exported = module.as<ExportedModelImpl>();
    if (exported == nullptr ||
        std::ranges::count(plans, &state_of(*exported), &ExportedPlan::state) > 0)
      return;
    ExportedPlanner planner(state_of(*exported), path.empty() ? "" : path + '.', settings,
                            patterns);
    if (settings.model_parallel.tensor_size > 1)
      planner.cut_tensors(name_own_weights(model, planner.plan.prefix, may_cut));
    if (settings.model_parallel.pipeline_size > 1 && may_pipeline && path.empty())
      planner.cut_stages();
    planner.choose_recomputed();
    plans.push_back(std::move(planner.plan));
  };
  if (model.module == nullptr) return plans;
  visit("", *model.module);
  for (const auto& item : model.module->named_modules("", /*include_self=*/false))
    visit(item.key(), *item.value());
  return plans;
}

}  // namespace accel::detail
