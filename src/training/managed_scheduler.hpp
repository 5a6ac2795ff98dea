#pragma once

#include <torch/optim/schedulers/lr_scheduler.h>

#include <memory>

#include "training/training_step.hpp"

namespace accel::detail {

/// Decides which calls on a prepared scheduler advance it.
class ManagedScheduler {
 public:
  explicit ManagedScheduler(const std::shared_ptr<TrainingStep>& step)
      : step_(step), closed_windows_(step->closed_windows()), update_clock_(step->update_clock()) {}

  /// Whether this call counts, which it then records.
  bool take_turn();
  /// Whether the scheduler's optimizer has skipped a step since the last call and applied none. So
  /// a call per epoch still counts when the epoch's last step overflowed.
  bool has_only_skipped(const torch::optim::LRScheduler& scheduler);
  /// Collective.
  double mean_over_ranks(double metric);

 private:
  std::weak_ptr<TrainingStep> step_;
  int64_t closed_windows_;  // At the last call that counted.
  int64_t update_clock_;
};

}  // namespace accel::detail
