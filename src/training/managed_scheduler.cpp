#include "training/managed_scheduler.hpp"

#include <accel/prepared.hpp>

#include "training/managed_optimizer.hpp"

namespace accel::detail {

bool ManagedScheduler::take_turn() {
  const auto step = lock_step(step_);
  // A call per epoch may come while a window is open, if the epoch's end did not close it.
  const bool after_updates = !step->in_micro_batch() && step->closed_windows() > closed_windows_;
  if (!step->window().closes() && !after_updates) return false;
  closed_windows_ = step->closed_windows();
  return true;
}

double ManagedScheduler::mean_over_ranks(double metric) {
  Communicator& ranks = lock_step(step_)->engine().ranks();
  ranks.require_same("scheduler.step(metric)");
  return ranks.all_reduce_number(metric, ReduceOp::Mean);
}

}  // namespace accel::detail

namespace accel {

void PreparedScheduler::step() const {
  if (managed_->take_turn()) scheduler_->step();
}

void PreparedPlateauScheduler::step(double metric) const {
  if (managed_->take_turn())
    scheduler_->step(static_cast<float>(managed_->mean_over_ranks(metric)));
}

}  // namespace accel
