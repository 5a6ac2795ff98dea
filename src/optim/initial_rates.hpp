// What PyTorch keeps as a parameter group's `initial_lr`. LibTorch's groups have no place for it.
#pragma once

#include <accel/schedules.hpp>

namespace accel::detail {

/// The group's rate before any schedule scaled it. If anything else has set the rate since, or no
/// schedule has, that is its present rate.
double initial_rate(const torch::optim::Optimizer& optimizer, size_t group);

/// Records that a schedule has changed the group's rate from `initial` to `scaled`.
void note_scaled_rate(const torch::optim::Optimizer& optimizer, size_t group, double initial,
                      double scaled);

/// What a checkpoint needs of a `LambdaLR`.
struct ScheduleAccess {
  /// After a load, this may include the rates of groups that the program has yet to add.
  static std::vector<double>& initial_rates(LambdaLR& schedule) { return schedule.initial_rates_; }
  static double factor(const LambdaLR& schedule, int64_t step) { return schedule.factor_(step); }
};

}  // namespace accel::detail
