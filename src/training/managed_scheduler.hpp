#pragma once

#include <memory>

#include "training/training_step.hpp"

namespace accel::detail {

/// Decides which calls on a prepared scheduler advance it.
class ManagedScheduler {
 public:
  explicit ManagedScheduler(const std::shared_ptr<TrainingStep>& step)
      : step_(step), closed_windows_(step->closed_windows()) {}

  /// Whether this call counts, which it then records.
  bool take_turn();
  /// Collective.
  double mean_over_ranks(double metric);

 private:
  std::weak_ptr<TrainingStep> step_;
  int64_t closed_windows_;  // At the last call that counted.
};

}  // namespace accel::detail
