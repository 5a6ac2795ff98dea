// How tensor parallelism, a pipeline and recomputation act inside an `ExportedModel`.
#pragma once

#include <unordered_map>

#include "config/settings.hpp"
#include "exported/state.hpp"
#include "parallel/module_patterns.hpp"
#include "parallel/tensor/graph_cuts.hpp"

namespace accel::detail {

struct ExportedPlan {
  ExportedState* state = nullptr;
  /// The path of the model in the prepared one, with a dot after it. Names below leave it out.
  std::string prefix{};
  /// For the graph of training and that of evaluation. Empty without `tp_size`.
  std::vector<GraphCuts> graphs{};
  /// By the weight's identity.
  std::unordered_map<void*, Cut> cuts{};
  /// The module with which each pipeline stage after the first begins.
  std::vector<std::string> split_points{};
  std::set<std::string> recomputed{};

  [[nodiscard]] bool changes_graph() const {
    return !cuts.empty() || !split_points.empty() || !recomputed.empty();
  }
  /// `group` may be null if nothing is cut.
  void apply(const std::shared_ptr<const TensorGroup>& group) const;
};

/// Plans each `ExportedModel` in `model`. Only one that is `model` itself can have stages.
/// `may_cut` tells which weights nothing else holds. Changes nothing, and does not communicate.
std::vector<ExportedPlan> plan_exported(const ModelTensors& model, const Settings& settings,
                                        const std::function<bool(const at::Tensor&)>& may_cut,
                                        bool may_pipeline, ModulePatterns& patterns);

}  // namespace accel::detail
