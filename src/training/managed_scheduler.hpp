#pragma once

#include <torch/optim/schedulers/lr_scheduler.h>
#include <torch/optim/schedulers/reduce_on_plateau_scheduler.h>

#include <memory>
#include <variant>

#include "training/training_step.hpp"

namespace accel::detail {

/// Whether the scheduler sets this optimizer's learning rates.
bool drives(const torch::optim::LRScheduler& scheduler, torch::optim::Optimizer& optimizer);

/// Decides which calls on a prepared scheduler advance it.
class ManagedScheduler {
 public:
  using Scheduler =
      std::variant<torch::optim::LRScheduler*, torch::optim::ReduceLROnPlateauScheduler*>;

  ManagedScheduler(Scheduler scheduler, const std::shared_ptr<TrainingStep>& step)
      : scheduler_(scheduler), step_(step), serial_(step->make_serial()) {
    catch_up();
  }

  [[nodiscard]] const Scheduler& scheduler() const { return scheduler_; }
  [[nodiscard]] int64_t serial() const { return serial_; }
  /// Steps an `LRScheduler`, if this call counts.
  void advance();
  /// Treats all updates so far as already counted, as after loading a checkpoint.
  void catch_up();

  /// Whether this call of `step` should advance the schedule. If so, it is recorded as counted.
  bool take_turn();
  /// Whether the scheduler's optimizer has skipped a step since the last call and applied none. So
  /// a call per epoch still counts when the epoch's last step overflowed.
  bool has_only_skipped(const torch::optim::LRScheduler& scheduler);
  /// Collective.
  double mean_over_ranks(double metric);

 private:
  Scheduler scheduler_;
  std::weak_ptr<TrainingStep> step_;
  int64_t serial_;
  int64_t closed_windows_ = 0;  // At the last call that counted.
  int64_t update_clock_ = 0;
};

}  // namespace accel::detail
