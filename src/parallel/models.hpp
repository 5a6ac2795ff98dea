#pragma once

#include "base/report.hpp"
#include "parallel/data/buffers.hpp"
#include "parallel/model_plan.hpp"
#include "parallel/pipeline/stages.hpp"
#include "parallel/traced_model.hpp"
#include "rewrite/rewrite.hpp"

namespace accel::detail {

/// When accel learns of a tensor.
enum class Arrival : std::uint8_t {
  /// It gets rank 0's values, and is sharded or kept in low precision as the settings say.
  BeforeForward,
  /// A graph may have used it, so it stays as it is, and must already be equal on all ranks.
  AfterForward,
};

struct ManagedModel;

/// Keeps some weights registered, and the models that were first to register them.
struct HeldWeights {
  std::vector<std::shared_ptr<Weight>> weights;
  std::vector<std::shared_ptr<ManagedModel>> models;
};

/// The state behind all `PreparedModel` handles to one module.
struct ManagedModel {
  /// Counts from 1, in the order of preparing.
  int64_t serial = 0;
  ModelTensors tensors;
  HeldWeights held;
  /// All ranks' pipeline stages. Empty if it is not pipelined, or gets them from a trace.
  std::vector<PipelineStage> stages;
  /// See `ModelPlan`.
  std::map<std::string, int> buffer_stages;
  /// Whether tensor parallelism or a pipeline has divided it.
  bool is_split = false;
  /// Null if no option needs its graph, and once the Accelerator is gone.
  std::shared_ptr<TracedModel> traced;
  /// What its calls pass through. Null once the Accelerator is gone.
  std::shared_ptr<const Rewrites> rewrites;
};

/// The prepared models. It applies each model's plan, and follows the program's later changes.
class Models {
 public:
  Models(WeightStore& store, const Settings& settings);
  Models(const Models&) = delete;
  Models& operator=(const Models&) = delete;
  ~Models();

  /// Called once a model's first call has laid out some of its weights.
  std::function<void()> after_layout = [] {};

  /// Sets what the calls of models that are prepared from now on pass through.
  void set_rewrites(std::vector<std::shared_ptr<const Rewrite>> list) {
    rewrites_ = std::move(list);
  }

  /// Those that a handle still holds, in the order of preparing.
  [[nodiscard]] std::vector<std::shared_ptr<ManagedModel>> all() const;

  /// Collective, unless the module is prepared already.
  std::shared_ptr<ManagedModel> prepare(const ModelTensors& tensors);
  /// Takes each model as it now is. Collective if one has gained tensors.
  void follow_changes(Arrival arrival);
  /// Collective. Registers those of an optimizer's tensors that belong to no prepared model.
  HeldWeights add_optimizer(std::span<const at::Tensor> tensors, Arrival arrival);
  /// For registered tensors. It holds only models with a serial number below `before`.
  [[nodiscard]] HeldWeights hold(std::span<const at::Tensor> tensors,
                                 int64_t before = INT64_MAX) const;

  /// Collective. The models that still wait for their first call, other than `except`, stay whole,
  /// and are sharded. One that `loss` has used stays as it is.
  void stop_waiting(const ManagedModel* except, const at::Tensor& loss = {}) const;
  /// Throws if `tp_size` or `pp_size` is above 1, and models are prepared but none is split that
  /// way, or if an option names a module that none has.
  void require_some_split() const;
  /// The same for `cp_size` and `sp_size`, after a forward. Collective until it has passed.
  void require_divided_sequence();
  /// Whether a rank that recomputes nothing needs no warning: a model has given its own, or has its
  /// blocks on other stages.
  [[nodiscard]] bool may_recompute_nothing() const;

  /// The dense or the sparse buffers that `average_buffers` works on.
  [[nodiscard]] std::vector<at::Tensor> averaged_buffers(bool are_strided) const;
  /// Collective. Averages buffers over the data-parallel ranks, if `broadcast_buffers` is on.
  void average_buffers(BufferSources sources) const;
  /// Collective. Gives all pipeline stages each buffer as the stage that updates it has it.
  void spread_buffers() const;

 private:
  /// Tensors to register, which are all new.
  struct Intake {
    std::string_view call;
    NamedTensors weights{};
    NamedTensors buffers{};
    int64_t model = 0;
    Arrival arrival = Arrival::BeforeForward;
  };

  using Added = std::vector<std::shared_ptr<Weight>>;

  /// Whether a size above 1 has yet to find a model that it can split without a trace.
  [[nodiscard]] bool needs_traced_splits(const Splits& own) const;
  void await_first_call(ManagedModel& model, Splits splits);
  void lay_out(ManagedModel& model, const ModelTensors& tensors, const ModelPlan& plan,
               NamedTensors buffers);
  void apply(ManagedModel& model, const ModelTensors& tensors, const ModelPlan& plan,
             NamedTensors buffers);
  void keep_slices(const ModelTensors& tensors, const ModelPlan& plan, const Added& weights,
                   const NamedTensors& buffers);
  void set_dtypes(const ModelTensors& tensors) const;
  void set_number_formats(const ModelTensors& tensors, const ModelPlan& plan);
  void keep_shards(const ModelTensors& tensors, const ModelPlan& plan, const Added& weights);
  void extend(ManagedModel& model, ModelTensors tensors, Arrival arrival);
  /// Checks the tensors, compares them across ranks, and registers the weights.
  Added add(const Intake& intake, std::string_view plan_signature = {});
  /// Puts weights and buffers on the device, with rank 0's values.
  void synchronize(std::vector<at::Tensor> weights, const NamedTensors& buffers,
                   const ModelTensors* model) const;
  [[nodiscard]] bool is_new(const at::Tensor& tensor) const;

  WeightStore& store_;
  const Job& job_;
  Settings settings_;
  ModelPlanner planner_;
  OneTimeWarning not_compiled_;
  OneTimeWarning without_effect_;
  std::vector<std::shared_ptr<const Rewrite>> rewrites_;
  std::vector<std::weak_ptr<ManagedModel>> models_;
  int64_t serials_ = 0;
  int64_t calls_ = 0;
  bool has_untraced_cuts_ = false;
  bool has_cut_a_model_ = false;
  bool has_divided_a_sequence_ = false;
  bool has_pipelined_a_model_ = false;
  bool recomputes_in_stages_ = false;
};

/// The tensors without their names.
std::vector<at::Tensor> values_of(const NamedTensors& tensors);

}  // namespace accel::detail
