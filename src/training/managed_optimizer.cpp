#include "training/managed_optimizer.hpp"

#include <accel/prepared.hpp>

#include <torch/optim/lbfgs.h>

#include <algorithm>

#include "optim/fused_step.hpp"
#include "training/clipping.hpp"

namespace accel::detail {

std::shared_ptr<TrainingStep> lock_step(const std::weak_ptr<TrainingStep>& step) {
  auto alive = step.lock();
  if (!alive) fail("the Accelerator that prepared this object is gone. Prepare it with a new one.");
  return alive;
}

ManagedOptimizer::ManagedOptimizer(torch::optim::Optimizer& optimizer,
                                   const std::shared_ptr<TrainingStep>& step)
    : optimizer_(optimizer), step_(step) {
  register_weights(*step);
}

std::vector<at::Tensor> ManagedOptimizer::weights() const {
  std::vector<at::Tensor> all;
  for (const auto& group : optimizer_.param_groups()) {
    all.insert(all.end(), group.params().begin(), group.params().end());
  }
  return all;
}

// Runs again before each step, because a program may add a parameter group at any time.
void ManagedOptimizer::register_weights(TrainingStep& step) {
  auto current = weights();
  const auto same = [](const at::Tensor& left, const at::Tensor& right) {
    return left.is_same(right);
  };
  if (replica_ && std::ranges::equal(current, registered_, same)) return;
  NamedTensors named;
  for (const at::Tensor& weight : current) {
    named.emplace_back(fmt::format("the optimizer's tensor #{}", named.size()), weight);
  }
  replica_ = step.engine().replicate("prepare(optimizer)", named, nullptr);
  registered_ = std::move(current);
}

void ManagedOptimizer::require_same_rates(TrainingStep& step) const {
  std::string call = "optimizer.step(), with the learning rate";
  for (const auto& group : optimizer_.param_groups()) {
    // A custom optimizer's options need not know their rate.
    try {
      call += fmt::format(" {}", group.options().get_lr());
    } catch (const c10::Error&) {
      break;
    }
  }
  step.engine().ranks().require_same(call, "Prepare the scheduler, and step it on all ranks.");
}

void ManagedOptimizer::finish_gradients(TrainingStep& step) {
  step.finish_gradients(last_reduction_);
  if (const double limit = step.settings().gradient_clipping; limit > 0) {
    const auto gradients = gradients_of(registered_);
    clip_to_norm(gradients, total_norm(gradients, 2), limit);
  }
}

void ManagedOptimizer::step() {
  const auto step = lock_step(step_);
  if (!step->window().closes()) return;
  if (dynamic_cast<torch::optim::LBFGS*>(&optimizer_) != nullptr) {
    fail("LBFGS evaluates the loss several times per step. Call optimizer.step(closure).");
  }
  register_weights(*step);
  finish_gradients(*step);
  update(*step);
}

void ManagedOptimizer::update(TrainingStep& step) {
  require_same_rates(step);
  if (!can_fuse(optimizer_)) {
    shared_update_.stop_sharing();
    optimizer_.step();
    return;
  }
  HostGroup* host = step.engine().ranks().host_group();
  for (const auto& updates : begin_fused_step(optimizer_)) {
    if (host != nullptr && shared_update_.apply(*host, optimizer_, updates)) continue;
    apply_whole_updates(optimizer_, updates);
  }
}

at::Tensor ManagedOptimizer::step(const torch::optim::Optimizer::LossClosure& closure) {
  if (!closure) {
    step();
    return {};
  }
  const auto step = lock_step(step_);
  if (step->in_micro_batch() && step->window().accumulates()) {
    fail(
        "optimizer.step(closure) cannot accumulate gradients, since the closure sees one "
        "micro-batch. Set gradient_accumulation_steps to 1.");
  }
  register_weights(*step);
  const auto evaluate = [&] {
    const at::AutoGradMode with_gradients(true);
    const at::Tensor loss = closure();
    finish_gradients(*step);
    // A line search branches on the loss, so all ranks must see the same one.
    const double factor = step->last_loss_factor();
    const auto mean = factor == 0 ? at::zeros_like(loss.detach()) : loss.detach() * factor;
    Communicator& ranks = step->engine().ranks();
    ranks.require_same("optimizer.step(closure)");
    ranks.all_reduce(mean, ReduceOp::Mean);
    return mean;
  };
  if (has_fused_kernel(optimizer_)) {
    auto loss = evaluate();
    update(*step);
    return loss;
  }
  require_same_rates(*step);
  return optimizer_.step(evaluate);
}

void ManagedOptimizer::zero_grad(bool set_to_none) {
  lock_step(step_)->clear_gradients(weights(), set_to_none, last_reduction_);
}

}  // namespace accel::detail

namespace accel {

void PreparedOptimizer::step() const { optimizer_->step(); }

at::Tensor PreparedOptimizer::step(const torch::optim::Optimizer::LossClosure& closure) const {
  return optimizer_->step(closure);
}

void PreparedOptimizer::zero_grad(bool set_to_none) const { optimizer_->zero_grad(set_to_none); }

std::vector<torch::optim::OptimizerParamGroup>& PreparedOptimizer::param_groups() const {
  return optimizer_->optimizer().param_groups();
}

}  // namespace accel
