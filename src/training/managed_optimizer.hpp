#pragma once

#include <torch/optim/optimizer.h>

#include <memory>
#include <vector>

#include "parallel/data/shared_update.hpp"
#include "parallel/whole_weights.hpp"
#include "training/on_shards.hpp"
#include "training/training_step.hpp"

namespace accel::detail {

/// The state behind all `PreparedOptimizer` handles to one optimizer.
class ManagedOptimizer {
 public:
  /// Collective. Registers the optimizer's tensors that belong to no prepared model.
  ManagedOptimizer(torch::optim::Optimizer& optimizer, Parallelism& parallel,
                   const std::shared_ptr<TrainingStep>& step);

  ManagedOptimizer(const ManagedOptimizer&) = delete;
  ManagedOptimizer& operator=(const ManagedOptimizer&) = delete;
  ~ManagedOptimizer();

  [[nodiscard]] torch::optim::Optimizer& optimizer() const { return optimizer_; }

  [[nodiscard]] int64_t serial() const { return serial_; }

  /// Takes the parameter groups as they now are. Collective if they have changed.
  void register_weights(Arrival arrival);
  /// Keeps alive the models that have taken its weights over since `register_weights`.
  void hold_models() { held_ = parallel_.models.hold(registered_); }

  /// An optimizer steps either on this rank's elements of its weights, or on whole weights with
  /// whole state on every rank. This scope is for using its state, and in the second case does
  /// nothing.
  [[nodiscard]] OnShards on_shards() const {
    return {optimizer_, parallel_.weights, steps_on_shards_};
  }
  /// Chooses how to step, for state that has just been loaded: this rank's part of it, or the
  /// whole.
  void adopt_state(bool is_partial);

  void step();
  at::Tensor step(const torch::optim::Optimizer::LossClosure& closure);
  void zero_grad(bool set_to_none);
  /// Collective for a schedule-free optimizer. Does nothing for any other.
  void set_train_mode(bool trains);

  [[nodiscard]] bool step_was_skipped() const;

  /// Sets work that follows each of the program's calls of `step`, such as a DeepSpeed file's
  /// schedule.
  void set_after_step(std::function<void()> work) { after_step_ = std::move(work); }
  void after_step() const { after_step_(); }

  /// Collective. Gives all ranks rank 0's state, after each has stepped on its own.
  void copy_state_from_first_rank();
  /// Stops sharing state with the host's other ranks, as when the Accelerator ends or local SGD
  /// begins.
  void release() { shared_update_.stop_sharing(); }

 private:
  [[nodiscard]] std::vector<at::Tensor> weights() const;
  [[nodiscard]] std::vector<double> rates() const;
  /// Returns the ranks' mean of the closure's loss, weighted as its gradients are.
  at::Tensor evaluate(TrainingStep& step, const torch::optim::Optimizer::LossClosure& closure);
  void note_step(TrainingStep& step);
  /// Collective. Returns whether all ranks will gather the same weights after the update.
  bool agree_on_update(TrainingStep& step) const;  // NOLINT(*-use-nodiscard)
  [[nodiscard]] WeightList shards_to_update() const;
  void clip(TrainingStep& step) const;
  /// Null unless the optimizer needs whole weights, and some rank lacks them.
  [[nodiscard]] std::unique_ptr<WholeWeights> make_weights_whole();
  void update(TrainingStep& step);
  void run_optimizer(bool has_same_copies);
  void update_local_elements();
  void step_unfused();

  torch::optim::Optimizer& optimizer_;
  std::weak_ptr<TrainingStep> step_;
  Parallelism& parallel_;  // Valid while `step_` is.
  int64_t serial_;
  std::vector<at::Tensor> registered_;
  std::optional<HeldWeights> held_;
  bool steps_on_shards_ = false;
  int64_t last_reduction_ = 0;
  int64_t local_updates_ = 0;
  SharedUpdate shared_update_;
  std::function<void()> after_step_ = [] {};
  OneTimeWarning about_unsaved_state_;
  OneTimeWarning about_whole_state_;
};

/// Throws if the Accelerator that made a handle has been destroyed.
std::shared_ptr<TrainingStep> lock_step(const std::weak_ptr<TrainingStep>& step);

}  // namespace accel::detail
