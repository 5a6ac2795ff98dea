#pragma once

#include <torch/optim/optimizer.h>

#include <memory>
#include <vector>

#include "parallel/data/shared_update.hpp"
#include "training/training_step.hpp"

namespace accel::detail {

/// The state behind all `PreparedOptimizer` handles to one optimizer.
class ManagedOptimizer {
 public:
  /// Collective. Registers the optimizer's tensors that belong to no prepared model.
  ManagedOptimizer(torch::optim::Optimizer& optimizer, const std::shared_ptr<TrainingStep>& step);

  ManagedOptimizer(const ManagedOptimizer&) = delete;
  ManagedOptimizer& operator=(const ManagedOptimizer&) = delete;
  ~ManagedOptimizer();

  [[nodiscard]] torch::optim::Optimizer& optimizer() const { return optimizer_; }

  [[nodiscard]] int64_t serial() const { return serial_; }

  /// Takes the parameter groups as they now are. Collective if they have changed.
  void register_weights(TrainingStep& step, Arrival arrival);

  void step();
  at::Tensor step(const torch::optim::Optimizer::LossClosure& closure);
  void zero_grad(bool set_to_none);

  [[nodiscard]] bool step_was_skipped() const;

  /// What follows each of the program's own calls of `step`, as a scheduler's step would.
  void set_after_step(std::function<void()> work) { after_step_ = std::move(work); }
  void after_step() const { after_step_(); }

  /// Collective. Gives all ranks rank 0's state, after each has stepped on its own.
  void copy_state_from_first_rank();
  /// For when the Accelerator is gone or local SGD begins, and each rank needs its own state.
  void release() { shared_update_.stop_sharing(); }

 private:
  [[nodiscard]] std::vector<at::Tensor> weights() const;
  [[nodiscard]] std::vector<double> rates() const;
  /// Returns the ranks' mean of the closure's loss, weighted as its gradients are.
  at::Tensor evaluate(TrainingStep& step, const torch::optim::Optimizer::LossClosure& closure);
  void note_step(TrainingStep& step);
  void require_same_rates(TrainingStep& step) const;
  void clip(TrainingStep& step) const;
  void update(TrainingStep& step);
  void run_optimizer(TrainingStep& step);

  torch::optim::Optimizer& optimizer_;
  std::weak_ptr<TrainingStep> step_;
  int64_t serial_;
  std::vector<at::Tensor> registered_;
  std::shared_ptr<Replica> replica_;
  int64_t last_reduction_ = 0;
  int64_t local_updates_ = 0;
  SharedUpdate shared_update_;
  std::function<void()> after_step_ = [] {};
  OneTimeWarning about_unsaved_state_;
};

/// Throws if the Accelerator that made a handle has been destroyed.
std::shared_ptr<TrainingStep> lock_step(const std::weak_ptr<TrainingStep>& step);

}  // namespace accel::detail
