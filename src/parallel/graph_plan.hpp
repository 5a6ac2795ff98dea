// How tensor parallelism, a pipeline and recomputation act inside an exported or a traced graph.
#pragma once

#include <unordered_map>

#include "config/settings.hpp"
#include "exported/state.hpp"
#include "parallel/module_patterns.hpp"
#include "parallel/tensor/graph_cuts.hpp"

namespace accel::detail {

struct GraphPlan {
  /// Null for a traced model.
  ExportedState* state = nullptr;
  /// The path of the model in the prepared one, with a dot after it. Names below leave it out.
  std::string prefix{};
  /// For each of the model's graphs, with that of training first. Empty without `tp_size`.
  std::vector<GraphCuts> graphs{};
  /// By the weight's identity.
  std::unordered_map<void*, Cut> cuts{};
  /// The module with which each pipeline stage after the first begins.
  std::vector<std::string> split_points{};
  std::set<std::string> recomputed{};

  [[nodiscard]] bool changes_graph() const {
    return !cuts.empty() || !split_points.empty() || !recomputed.empty();
  }
  /// Changes an `ExportedModel`. `group` may be null if nothing is cut.
  void apply(const std::shared_ptr<const TensorGroup>& group) const;
};

/// What the options say about the modules of one graph. It does not communicate.
class GraphPlanner {
 public:
  /// `prefix` is as in `GraphPlan`.
  GraphPlanner(ModuleClasses classes, std::string prefix, const Settings& settings,
               ModulePatterns& patterns);

  /// It has no weights yet.
  [[nodiscard]] CutRequest cut_request() const;
  /// Empty if the graph has too few modules.
  [[nodiscard]] std::vector<std::string> choose_split_points(const Graph& graph) const;
  [[nodiscard]] std::set<std::string> choose_recomputed() const;

 private:
  [[nodiscard]] std::set<std::string> modules_like(const std::string& pattern) const;

  ModuleClasses classes_;
  std::string prefix_;
  const Settings& settings_;
  ModulePatterns& patterns_;
  std::set<std::string> blocks_;
};

/// Plans each `ExportedModel` in `model`. Only one that is `model` itself can have stages.
/// `may_cut` tells which weights nothing else holds. Changes nothing, and does not communicate.
std::vector<GraphPlan> plan_exported(const ModelTensors& model, const Settings& settings,
                                     const std::function<bool(const at::Tensor&)>& may_cut,
                                     bool may_pipeline, ModulePatterns& patterns);

}  // namespace accel::detail
