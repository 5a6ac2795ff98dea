#pragma once

#include <accel/detail/model_tensors.hpp>

#include <map>
#include <set>
#include <unordered_set>

#include "base/report.hpp"
#include "parallel/graph_plan.hpp"
#include "parallel/unit_planner.hpp"
#include "weights/weight_store.hpp"

namespace accel::detail {

/// How tensor parallelism and a pipeline divide one model. Tensors go by their identity.
struct Splits {
  std::unordered_map<void*, Cut> cuts;
  /// Set under sequence parallelism.
  std::optional<int64_t> sequence_dim;
  /// The module with which each pipeline stage after the first begins. Empty without a pipeline.
  std::vector<std::string> split_points;
  /// The stages that use each parameter and buffer.
  std::unordered_map<void*, std::set<int>> stages;
  std::vector<GraphPlan> graphs;
};

/// What `prepare` will do to one model, as plain data. Weights go by the first of their names.
struct ModelPlan : Splits {
  /// The weights that are not registered yet, in the model's order, without their sharding.
  std::vector<std::pair<std::string, Layout>> layouts;
  /// For each buffer, the pipeline rank that updates it.
  std::map<std::string, int> buffer_stages;
  /// The units to shard on this pipeline stage. Their indices point into `layouts`.
  std::vector<PlannedUnit> units;
  /// The weights that a forward uses in low precision, registered or not.
  std::set<std::string> low_precision;
  /// The weights that `quantize_frozen` stores, and whether each is inputs x outputs. They are not
  /// sharded.
  std::unordered_map<void*, bool> quantized;

  [[nodiscard]] bool has_cuts() const;
};

/// The identities of the weights that must stay whole.
std::unordered_set<void*> find_uncuttable(const ModelTensors& model);

class ModelPlanner {
 public:
  ModelPlanner(const WeightStore& store, const Settings& settings);

  /// The dtype in which forwards use float32 matrices, where `prepare` must arrange that. Otherwise
  /// autocast's own copies do.
  static std::optional<at::ScalarType> low_precision(const Settings& settings);

  using Chooser = std::function<bool(const at::Tensor&)>;

  /// These change no tensor and do not communicate. They throw if the settings do not fit the
  /// model. Weights for which `is_new` is false keep their layout.
  ///
  /// The splits that need no trace: those of parallel layers, exported graphs and a `Sequential`.
  Splits plan_splits(const ModelTensors& model, const Chooser& is_new, bool may_pipeline);
  ModelPlan plan(const ModelTensors& model, const Chooser& is_new, Splits splits);

  /// For the modules of a model that is traced.
  GraphPlanner graph_planner(const ModelTensors& model);

  [[nodiscard]] const ModulePatterns& patterns() const { return patterns_; }

 private:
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
