#include "training/managed_scheduler.hpp"

#include <accel/prepared.hpp>

#include <algorithm>

#include "torch_internals/private_members.hpp"
#include "training/managed_optimizer.hpp"

namespace accel::detail {

bool drives(const torch::optim::LRScheduler& scheduler, torch::optim::Optimizer& optimizer) {
  const auto rates = current_rates(scheduler);
  if (rates.empty() || rates.size() != optimizer.param_groups().size()) return false;
  auto& options = optimizer.param_groups().front().options();
  try {
    const double rate = options.get_lr();
    options.set_lr((2 * rate) + 1);
    const bool follows = current_rates(scheduler) != rates;
    options.set_lr(rate);
    return follows;
  } catch (const c10::Error&) {
    return false;  // A custom optimizer's options need not know their rate.
  }
}

void ManagedScheduler::catch_up() {
  const auto step = lock_step(step_);
  closed_windows_ = step->closed_windows();
  update_clock_ = step->updates().clock();
}

bool ManagedScheduler::has_only_skipped(const torch::optim::LRScheduler& scheduler) {
  const auto step = lock_step(step_);
  const int64_t since = std::exchange(update_clock_, step->updates().clock());
  // Inside a window, only an update makes this a call per epoch: the last window may have closed
  // without one, if the program skipped its step.
  const bool is_inside = !step->window().closes();
  return std::ranges::any_of(step->updates().entries(), [&](const auto& entry) {
    const auto& [optimizer, history] = entry;
    return (is_inside || history.skipped_at > since) && history.applied_at <= since &&
           drives(scheduler, *optimizer);
  });
}

void ManagedScheduler::advance() {
  lock_step(step_)->before_training();
  lock_step(step_)->announce({.kind = TrainingCall::Kind::SchedulerStep, .object = serial_});
  torch::optim::LRScheduler& schedule = *std::get<torch::optim::LRScheduler*>(scheduler_);
  if (take_turn() && !has_only_skipped(schedule)) schedule.step();
}

bool ManagedScheduler::take_turn() {
  const auto step = lock_step(step_);
  // A call per epoch may come while a window is open, if the epoch's end did not close it.
  const bool after_updates = !step->in_micro_batch() && step->closed_windows() > closed_windows_;
  if (!step->window().closes() && !after_updates) return false;
  closed_windows_ = step->closed_windows();
  return true;
}

double ManagedScheduler::mean_over_ranks(double metric) {
  lock_step(step_)->before_training();
  Communicator& ranks = *lock_step(step_)->job().world;
  ranks.require_same("scheduler.step(metric)");
  return ranks.all_reduce_number(metric, ReduceOp::Mean);
}

}  // namespace accel::detail

namespace accel {

void PreparedScheduler::step(detail::CallSite site) const {
  const detail::AtCallSite here(site);
  managed_->advance();
}

void PreparedPlateauScheduler::step(double metric, detail::CallSite site) const {
  const detail::AtCallSite here(site);
  if (managed_->take_turn())
    scheduler_->step(static_cast<float>(managed_->mean_over_ranks(metric)));
}

}  // namespace accel
