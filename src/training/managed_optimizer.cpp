#include "training/managed_optimizer.hpp"

#include <accel/prepared.hpp>

#include <c10/util/Type.h>
#include <fmt/ranges.h>
#include <torch/optim/lbfgs.h>

#include <algorithm>
#include <sstream>

#include "optim/fused_step.hpp"
#include "optim/optimizer_state.hpp"
#include "torch_internals/autocast.hpp"
#include "torch_internals/profiler.hpp"
#include "training/clipping.hpp"
#include "training/debug_checks.hpp"
#include "training/on_masters.hpp"

namespace accel::detail {

namespace {

std::string summarize(torch::optim::Optimizer& optimizer) {
  std::string text = c10::demangle(typeid(optimizer).name());
  for (auto& group : optimizer.param_groups()) {
    text += fmt::format(", {} weights with", group.params().size());
    for (const auto& [name, field] : fields_of(group.options())) {
      text += fmt::format(
          " {}={}", name,
          std::visit([](const auto* value) { return fmt::format("{}", *value); }, field));
    }
  }
  return text;
}

}  // namespace

std::shared_ptr<TrainingStep> lock_step(const std::weak_ptr<TrainingStep>& step) {
  auto alive = step.lock();
  if (!alive) fail("the Accelerator that prepared this object is gone. Prepare it with a new one.");
  return alive;
}

ManagedOptimizer::ManagedOptimizer(torch::optim::Optimizer& optimizer,
                                   const std::shared_ptr<TrainingStep>& step)
    : optimizer_(optimizer), step_(step), serial_(step->make_serial()) {
  register_weights(*step);
  step->engine().world().require_same("prepare(optimizer), " + summarize(optimizer),
                                      "Give the optimizer the same options on all ranks.");
  step->engine().require_none_summoned("prepare(optimizer)");
  move_state_to_weights(optimizer_, step->engine());
}

ManagedOptimizer::~ManagedOptimizer() {
  if (const auto step = step_.lock()) step->histories().erase(&optimizer_);
}

bool ManagedOptimizer::step_was_skipped() const {
  return lock_step(step_)->histories()[&optimizer_].last_was_skipped();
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
  replica_ = step.engine().add_optimizer(named);
  registered_ = std::move(current);
}

std::vector<double> ManagedOptimizer::rates() const {
  std::vector<double> known;
  for (const auto& group : optimizer_.param_groups()) {
    if (const auto rate = rate_of(group.options())) known.push_back(*rate);
  }
  return known;
}

void ManagedOptimizer::require_same_rates(TrainingStep& step) const {
  const DataParallel& engine = step.engine();
  (engine.is_local() ? engine.gradient_ranks() : engine.world())
      .require_same(
          fmt::format("optimizer.step(), with the learning rate {}", fmt::join(rates(), " ")),
          "Prepare the scheduler, and step it on all ranks.");
}

void ManagedOptimizer::clip(TrainingStep& step) const {
  if (const double limit = step.settings().gradient_clipping; limit > 0) {
    const GradientSet gradients(step.engine(), registered_);
    gradients.clip_to_norm(gradients.norm(2), limit);
  }
}

void ManagedOptimizer::step() {
  const auto step = lock_step(step_);
  if (!step->window().closes()) return;
  if (step->is_joining())
    step->announce({.kind = TrainingCall::Kind::Step, .object = serial_, .numbers = rates()});
  if (dynamic_cast<torch::optim::LBFGS*>(&optimizer_) != nullptr) {
    fail("LBFGS evaluates the loss several times per step. Call optimizer.step(closure).");
  }
  register_weights(*step);
  step->finish_gradients(last_reduction_);
  update(*step);
}

void ManagedOptimizer::update(TrainingStep& step) {
  const Span span(Phase::Optimizer, "optimizer.step");
  DataParallel& engine = step.engine();
  const auto plain = suspend_autocast(engine.device().type());
  require_same_rates(step);
  const bool applies = step.scaling().judge(engine, registered_);
  step.record_update(optimizer_, applies);
  if (!applies) return;
  // Before as well as after, since an update that a host's ranks divide hides a difference.
  const bool compares_replicas = step.settings().debug && !engine.is_local();
  if (compares_replicas) require_identical_replicas(engine);
  clip(step);
  run_optimizer(step);
  engine.publish(registered_);
  forget_cast_weights();
  if (compares_replicas) require_identical_replicas(engine);
  if (step.local_steps() > 0 && ++local_updates_ % step.local_steps() == 0) {
    engine.average_weights(engine.parameters_of(registered_));
    if (step.settings().broadcast_buffers) engine.broadcast_buffers();
  }
}

void ManagedOptimizer::run_optimizer(TrainingStep& step) {
  const OnMasters on_masters(optimizer_, step.engine());
  if (!can_fuse(optimizer_)) {
    shared_update_.stop_sharing();
    optimizer_.step();
    return;
  }
  HostGroup* host = on_masters.has_shards() ? nullptr : step.engine().gradient_ranks().host_group();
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
  if (step->is_joining())
    fail("optimizer.step(closure) cannot be used inside join_uneven_inputs()");
  if (step->in_micro_batch() && step->window().accumulates()) {
    fail(
        "optimizer.step(closure) cannot accumulate gradients, since the closure sees one "
        "micro-batch. Set gradient_accumulation_steps to 1.");
  }
  register_weights(*step);
  const auto autocast = AutocastState::current(step->engine().device().type());
  const auto evaluate = [&] {
    const at::AutoGradMode with_gradients(true);
    const AutocastScope as_outside(autocast);
    const at::Tensor loss = closure();
    step->finish_gradients(last_reduction_);
    // A line search branches on the loss, so all ranks must see the same one.
    const double factor = step->last_loss_factor();
    const auto mean = factor == 0 ? at::zeros_like(loss.detach()) : loss.detach() * factor;
    Communicator& ranks = step->engine().gradient_ranks();
    ranks.require_same("optimizer.step(closure)");
    ranks.all_reduce(mean, ReduceOp::Mean);
    return mean;
  };
  if (is_element_wise(optimizer_)) {
    auto loss = evaluate();
    update(*step);
    return loss;
  }
  step->engine().require_undivided("an optimizer that evaluates its closure itself");
  const OnMasters refuses_shards(optimizer_, step->engine());
  const Settings& settings = step->settings();
  if (settings.scaler.enabled || settings.amp_level == AmpLevel::O2 || step->local_steps() > 0) {
    fail(
        "this optimizer may evaluate its closure in the middle of an update, which does not work "
        "with loss scaling, amp_level o2 or local SGD. Use bf16 at level o1.");
  }
  require_same_rates(*step);

  const auto plain = suspend_autocast(autocast.device);
  auto first_loss = optimizer_.step([&] {
    auto loss = evaluate();
    clip(*step);
    return loss;
  });
  step->record_update(optimizer_, /*was_applied=*/true);
  if (settings.debug) require_identical_replicas(step->engine());
  return first_loss;
}

void ManagedOptimizer::copy_state_from_first_rank() {
  if (std::exchange(local_updates_, 0) == 0) return;
  const DataParallel& engine = lock_step(step_)->engine();
  Communicator& ranks = engine.ranks();
  std::ostringstream saved;
  if (ranks.rank() == 0) {
    torch::serialize::OutputArchive archive;
    optimizer_.save(archive);
    archive.save_to(saved);
  }
  const std::string bytes = ranks.broadcast_bytes(std::move(saved).str(), 0);
  torch::serialize::InputArchive archive;
  archive.load_from(bytes.data(), bytes.size(), engine.device());
  if (archive.keys().empty()) {
    return about_unsaved_state_(
        "an optimizer saves no state, so each rank keeps its own after local SGD. If it has any, "
        "implement its save() and load(), or the ranks' weights will drift apart.");
  }
  if (ranks.rank() != 0) load_archive(optimizer_, archive);
}

void ManagedOptimizer::zero_grad(bool set_to_none) {
  const auto step = lock_step(step_);
  step->announce({.kind = TrainingCall::Kind::ZeroGrad, .object = serial_, .flag = set_to_none});
  step->clear_gradients(weights(), set_to_none, last_reduction_);
}

}  // namespace accel::detail

namespace accel {

void PreparedOptimizer::step(detail::CallSite site) const {
  const detail::AtCallSite here(site);
  optimizer_->step();
}

at::Tensor PreparedOptimizer::step(const torch::optim::Optimizer::LossClosure& closure,
                                   detail::CallSite site) const {
  const detail::AtCallSite here(site);
  return optimizer_->step(closure);
}

void PreparedOptimizer::zero_grad(bool set_to_none, detail::CallSite site) const {
  const detail::AtCallSite here(site);
  optimizer_->zero_grad(set_to_none);
}

bool PreparedOptimizer::step_was_skipped() const { return optimizer_->step_was_skipped(); }

std::vector<torch::optim::OptimizerParamGroup>& PreparedOptimizer::param_groups() const {
  return optimizer_->optimizer().param_groups();
}

}  // namespace accel
