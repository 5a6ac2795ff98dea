// An optimizer's state by parameter name, as Python's `state_dict()` has it.
#pragma once

#include <torch/optim/optimizer.h>

#include <unordered_map>

#include "checkpoint/state/weights.hpp"

namespace accel::detail {

/// What a checkpoint calls an optimizer's weights.
struct OptimizerWeights {
  /// Names begin with "1:" and so on if the optimizer spans several models. Tensors that belong to
  /// none are "#0", "#1" and so on.
  OptimizerWeights(torch::optim::Optimizer& optimizer, std::span<const ModelTensors> models,
                   const WeightStore& store);

  /// By group, as the optimizer lists them.
  std::vector<std::vector<StateTensor>> groups;
  /// The tensors that belong to no model, whose values are saved with the optimizer.
  std::vector<StateTensor> loose;
};

/// Whether `make_state` knows its class. Any other optimizer is saved by its own `save()`.
bool has_known_state(const torch::optim::Optimizer& optimizer);

/// Throws if an optimizer that saves itself may have state that is not among the `saved` entries.
void require_own_state_saved(const torch::optim::Optimizer& optimizer, const Datum& saved,
                             bool has_stepped);

/// Collective along the pipeline axis. For the weights on other stages: state of the form that they
/// have there, without values.
using ForeignStates = std::unordered_map<void*, std::unique_ptr<torch::optim::OptimizerParamState>>;
ForeignStates outline_foreign_states(torch::optim::Optimizer& optimizer, const WeightStore& store);

/// With `apart`, the tensors that have a weight's shape go there, and not into the result.
Datum describe_optimizer(torch::optim::Optimizer& optimizer, const OptimizerWeights& weights,
                         const ForeignStates& foreign, Snapshot& snapshot, NamedBytes* apart);

/// The change that gives the groups from `first` on their saved options, as far as both sides have
/// them. Throws as `OptimizerLoad`.
std::function<void()> plan_options(torch::optim::Optimizer& optimizer, const Datum& saved,
                                   size_t first, std::string_view subject);

/// The loading of the per-weight state. Nothing changes until `apply`.
class OptimizerLoad {
 public:
  /// Throws `Malformed`, or `Error` that begins with `subject` if the state does not fit.
  OptimizerLoad(torch::optim::Optimizer& optimizer, const OptimizerWeights& weights,
                const Datum& saved, const StoredTensors& apart, std::string_view subject);

  void require_present(const StoredCheckpoint& checkpoint) const;
  /// The optimizer's state must be empty.
  void apply() const;

 private:
  struct Entry {
    StateTensor weight;
    int64_t step = 0;
    StoredTensors tensors{};
  };

  void add_entry(const StateTensor& weight, const std::string& name, const Datum& state,
                 const StoredTensors& apart, std::span<const char* const> needed,
                 Differences& differences);

  torch::optim::Optimizer* optimizer_;
  std::vector<Entry> entries_;
};

}  // namespace accel::detail
