#pragma once

#include <accel/detail/model_tensors.hpp>

#include <map>
#include <set>

#include "base/report.hpp"
#include "parallel/exported_plan.hpp"
#include "parallel/unit_planner.hpp"
#include "weights/weight_store.hpp"

namespace accel::detail {

/// What `prepare` will do to one model, as plain data. Weights go by the first of their names.
struct ModelPlan {
  /// The weights that are not registered yet, in the model's order, without their sharding.
  std::vector<std::pair<std::string, Layout>> layouts;
  /// The module with which each pipeline stage after the first begins. Empty without a pipeline.
  std::vector<std::string> split_points;
  std::vector<ExportedPlan> exported;
  /// For each buffer, the pipeline rank that updates it.
  std::map<std::string, int> buffer_stages;
  /// Set under sequence parallelism.
  std::optional<int64_t> sequence_dim;
  /// The units to shard on this pipeline stage. Their indices point into `layouts`.
  std::vector<PlannedUnit> units;
  /// The weights that a forward uses in low precision, registered or not.
  std::set<std::string> low_precision;

  [[nodiscard]] bool has_cuts() const;
};

class ModelPlanner {
 public:
  ModelPlanner(const WeightStore& store, const Settings& settings);

  /// The dtype in which forwards use float32 matrices, where `prepare` must arrange that. Otherwise
  /// autocast's own copies do.
  static std::optional<at::ScalarType> low_precision(const Settings& settings);

  /// Changes no tensor and does not communicate. Throws if the settings do not fit the model.
  /// Weights for which `is_new` is false keep their layout.
  ModelPlan plan(const ModelTensors& model, const std::function<bool(const at::Tensor&)>& is_new,
                 bool may_cut, bool may_pipeline);

  [[nodiscard]] const ModulePatterns& patterns() const { return patterns_; }

 private:
  /// Returns the cuts, by the weight's identity.
  std::unordered_map<void*, Cut> plan_splits(const ModelTensors& model,
                                             const std::function<bool(const at::Tensor&)>& is_new,
                                             bool may_pipeline, ModelPlan& plan);
  void plan_units(const ModelTensors& model, ModelPlan& plan);

  const WeightStore& store_;
  Settings settings_;
  ModulePatterns patterns_;
  OneTimeWarning whole_sequence_;
  bool uses_low_precision_;
  /// Set under every sharding strategy, so that one process finds the same mistakes as many.
  std::optional<UnitPlanner> units_;
};

}  // namespace accel::detail
