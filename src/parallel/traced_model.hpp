// What accel does with the graphs of a model that is traced.
#pragma once

#include <list>

#include "graph/capture.hpp"
#include "parallel/model_plan.hpp"
#include "parallel/pipeline/stages.hpp"
#include "torch_internals/allocator.hpp"
#include "trace/trace.hpp"

namespace accel::detail {

/// Whether `compile` traces each C++ model, to capture it. That is for GPUs and whole models.
bool traces_to_capture(const Settings& settings, const AcceleratorState& state);

/// A model's passes, and the results for its latest graphs.
class TracedModel {
 public:
  /// Collective. Lays out those of the unplaced weights that are among `weights`.
  using Place = std::function<void(const std::unordered_set<void*>& weights, Splits splits)>;

  /// `tensors`, `store` and `settings` must outlive it.
  TracedModel(const ModelTensors& tensors, WeightStore& store, const Settings& settings,
              GraphPlanner planner);

  /// Leaves weights whole until a graph shows how to divide them. `splits` are those that need no
  /// trace. Weights in `may_cut` can get other cuts.
  void await_layout(std::unordered_set<void*> weights, std::unordered_set<void*> may_cut,
                    Splits splits, Place place);
  [[nodiscard]] bool awaits_layout() const { return !unplaced_.empty(); }
  [[nodiscard]] bool awaits(const at::Tensor& weight) const;
  /// Another model uses these too, so they stay whole.
  void keep_whole(const NamedTensors& weights);
  /// Collective. Lays out the weights that no graph has used.
  void place_rest();
  /// Collective. Lays out these weights without cuts or stages, if they still wait.
  void place_now(const NamedTensors& tensors);
  void leave_rest() { unplaced_.clear(); }

  [[nodiscard]] const ModelTensors& tensors() const { return tensors_; }
  [[nodiscard]] const WeightStore& store() const { return store_; }
  [[nodiscard]] ResultFormCache& forms() { return forms_; }
  /// Whether a call on this thread, in its present modes, is to be traced.
  [[nodiscard]] bool traces_call() const;
  /// Whether `pipeline_step` gets the stages from `cut_into_stages`.
  [[nodiscard]] bool has_traced_stages() const;
  [[nodiscard]] bool has_divided_sequence() const { return has_divided_sequence_; }
  [[nodiscard]] const std::set<std::string>& recomputed() const { return recomputed_; }
  [[nodiscard]] bool has_given_up() const { return has_given_up_; }
  /// Notes a `checkpoint()` region, and returns whether the trace goes on through it.
  bool takes_region();

  /// Collective if the model is divided. Runs a graph on all pipeline ranks.
  Values run(Trace& trace);
  /// Collective. The stages of a graph with one output, which hold its inputs.
  std::vector<PipelineStage> cut_into_stages(Trace trace);

 private:
  /// A graph after tensor and context parallelism.
  struct Divided {
    std::string signature;
    Graph graph{};
    std::set<std::string> recomputed{};
    bool has_cuts = false;
    bool divides_sequence = false;
    std::vector<Graph> stages{};
    /// By the stage, or -1 for the whole graph.
    std::map<int, std::shared_ptr<const Interpreter>> interpreters{};
  };

  /// Whether only recomputation or `compile` needs the trace, so that the model can run without it.
  [[nodiscard]] bool is_optional() const;
  void give_up(std::string_view interruption);
  void place(const Graph& graph, const Trace& trace, bool with_stages);
  void place_stages(const Graph& graph, const Trace& trace, Splits& splits);
  [[nodiscard]] CutRequest request_for(const Trace& trace) const;
  std::shared_ptr<Divided> divide(const Trace& trace, bool with_stages);
  void divide_positions(Divided& divided);
  Values run_part(Divided& divided, int stage, Values inputs);

  const ModelTensors& tensors_;
  WeightStore& store_;
  const Settings& settings_;
  GraphPlanner planner_;
  CutRequest usual_request_;
  std::set<std::string> recomputed_;
  std::shared_ptr<const TensorGroup> tensor_group_;
  std::shared_ptr<const TensorGroup> context_group_;

  std::unordered_set<void*> unplaced_;
  std::unordered_set<void*> may_cut_;
  Splits splits_;
  Place place_;
  std::vector<std::string> split_points_;
  bool has_traced_cuts_ = false;
  bool has_divided_sequence_ = false;
  bool has_given_up_ = false;

  ResultFormCache forms_;
  /// The latest first.
  std::list<std::shared_ptr<Divided>> graphs_;
  std::optional<KeepFreedMemory> kept_memory_;
  std::optional<GpuCapture> capture_;
};

}  // namespace accel::detail
