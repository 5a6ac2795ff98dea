#include "training/managed_optimizer.hpp"

#include <accel/prepared.hpp>

#include <c10/util/Type.h>
#include <fmt/ranges.h>
#include <torch/optim/lbfgs.h>

#include <algorithm>
#include <sstream>

#include "optim/fused_step.hpp"
#include "optim/optimizer_state.hpp"
#include "optim/sparse_step.hpp"
#include "state/random_streams.hpp"
#include "torch_internals/autocast.hpp"
#include "torch_internals/profiler.hpp"
#include "training/clipping.hpp"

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

at::Tensor weighted_like_gradients(const at::Tensor& returned,
                                   const std::vector<TrainingStep::WeightedLoss>& losses) {
  // A mean over no items is NaN, and stays NaN when multiplied by 0.
  const auto times = [](const at::Tensor& loss, double factor) {
    return factor == 0 ? at::zeros_like(loss) : loss * factor;
  };
  const double first = losses.empty() ? 1 : losses.front().factor;
  if (std::ranges::all_of(losses, [&](const auto& part) { return part.factor == first; }))
    return times(returned, first);
  at::Tensor sum = at::zeros_like(returned);
  at::Tensor weighted = at::zeros_like(returned);
  for (const auto& [loss, factor] : losses) {
    sum += loss.sum();
    weighted += times(loss.sum(), factor);
  }
  if (at::allclose(sum, returned, /*rtol=*/1e-5, /*atol=*/0, /*equal_nan=*/true)) return weighted;
  fail(
      "the closure gave backward() losses with different weights, and returned something other "
      "than their sum, which cannot be weighted across ranks. Return their sum.");
}

}  // namespace

std::shared_ptr<TrainingStep> lock_step(const std::weak_ptr<TrainingStep>& step) {
  auto alive = step.lock();
  if (!alive) fail("the Accelerator that prepared this object is gone. Prepare it with a new one.");
  return alive;
}

ManagedOptimizer::ManagedOptimizer(torch::optim::Optimizer& optimizer, Parallelism& parallel,
                                   const std::shared_ptr<TrainingStep>& step)
    : optimizer_(optimizer), step_(step), parallel_(parallel), serial_(step->make_serial()) {
  register_weights(Arrival::BeforeForward);
  step->job().world->require_same("prepare(optimizer), " + summarize(optimizer),
                                  "Give the optimizer the same options on all ranks.");
  parallel.weights.require_none_summoned("prepare(optimizer)");
  adopt_state(/*is_partial=*/false);
  step->accumulation().add_optimizer(optimizer_);
  step->updates().add(optimizer_);
}

void ManagedOptimizer::adopt_state(bool is_partial) {
  const WeightStore& store = parallel_.weights;
  steps_on_shards_ = is_partial || !store.may_split() || can_step_on_shards(optimizer_, store);
  const OnShards scope = on_shards();
  move_state_to_weights(optimizer_);
}

ManagedOptimizer::~ManagedOptimizer() {
  const auto step = step_.lock();
  if (!step) return;
  step->updates().remove(optimizer_);
  step->accumulation().remove_optimizer(optimizer_);
}

bool ManagedOptimizer::step_was_skipped() const {
  return lock_step(step_)->updates().entries().at(&optimizer_).last_was_skipped();
}

std::vector<at::Tensor> ManagedOptimizer::weights() const {
  std::vector<at::Tensor> all;
  for (const auto& group : optimizer_.param_groups()) {
    all.insert(all.end(), group.params().begin(), group.params().end());
  }
  return all;
}

void ManagedOptimizer::register_weights(Arrival arrival) {
  auto current = weights();
  const auto same = [](const at::Tensor& left, const at::Tensor& right) {
    return left.is_same(right);
  };
  if (held_ && std::ranges::equal(current, registered_, same)) return;
  parallel_.models.follow_changes(arrival);
  held_ = parallel_.models.add_optimizer(current, arrival);
  registered_ = std::move(current);
}

std::vector<double> ManagedOptimizer::rates() const {
  std::vector<double> known;
  for (const auto& group : optimizer_.param_groups()) {
    if (const auto rate = rate_of(group.options())) known.push_back(*rate);
  }
  return known;
}

bool ManagedOptimizer::agree_on_update(TrainingStep& step) const {
  return step.agree_on_update(
      fmt::format("optimizer.step(), with the learning rate {}", fmt::join(rates(), " ")),
      "Prepare the scheduler, and step it on all ranks.",
      WeightStore::fingerprint_copies(shards_to_update()));
}

WeightList ManagedOptimizer::shards_to_update() const {
  if (parallel_.weights.sharding() == nullptr) return {};
  const auto hidden = parallel_.weights.hide_placeholders();
  WeightList updated = parallel_.weights.find_all(registered_);
  std::erase_if(updated, [](const Weight* weight) { return !weight->local().grad().defined(); });
  return updated;
}

void ManagedOptimizer::clip(TrainingStep& step) const {
  if (const double limit = step.settings().gradient_clipping; limit > 0) {
    const GradientSet gradients(parallel_.weights, registered_);
    gradients.clip_to_norm(gradients.norm(2), limit);
  }
}

void ManagedOptimizer::step() {
  const auto step = lock_step(step_);
  step->before_training();
  if (step->is_joining())
    step->announce({.kind = TrainingCall::Kind::Step, .object = serial_, .numbers = rates()});
  if (dynamic_cast<torch::optim::LBFGS*>(&optimizer_) != nullptr) {
    fail("LBFGS evaluates the loss several times per step. Call optimizer.step(closure).");
  }
  register_weights(Arrival::AfterForward);
  if (!step->window().closes()) return note_step(*step);
  step->finish_gradients(last_reduction_);
  note_step(*step);
  update(*step);
}

void ManagedOptimizer::note_step(TrainingStep& step) {
  if (step.settings().gradient_accumulation_steps == 1) return;
  const auto hidden = parallel_.weights.hide_placeholders();
  step.accumulation().note_step(optimizer_, registered_);
}

void ManagedOptimizer::update(TrainingStep& step) {
  const Span span(Phase::Optimizer, "optimizer.step");
  WeightStore& store = parallel_.weights;
  const auto plain = suspend_autocast(step.job().state.device.type());
  const bool has_same_copies = agree_on_update(step);
  const bool applies = step.scaling().judge(store, registered_);
  step.record_update(optimizer_, applies);
  if (!applies) return;
  step.check_before_update();
  clip(step);
  run_optimizer(has_same_copies);
  forget_cast_weights();
  step.check_after_update();
  if (step.local_steps() > 0 && ++local_updates_ % step.local_steps() == 0)
    step.average_models(store.find_all(registered_));
}

std::unique_ptr<WholeWeights> ManagedOptimizer::make_weights_whole() {
  WeightStore& store = parallel_.weights;
  const auto is_partial = [&](const at::Tensor& tensor) {
    return store.layout_of(tensor).is_partial();
  };
  if (std::ranges::none_of(registered_, is_partial)) return nullptr;
  about_whole_state_(fmt::format(
      "{} gets whole weights for its step, and every rank keeps all of its state. To save that "
      "memory, an optimizer must derive from accel::ElementWiseOptimizer, make its state in "
      "step(), and have a save() if it has members.",
      c10::demangle(typeid(optimizer_).name())));
  return std::make_unique<WholeWeights>(store, registered_, /*with_gradients=*/true,
                                        "optimizer.step()");
}

void ManagedOptimizer::run_optimizer(bool has_same_copies) {
  if (steps_on_shards_) {
    const WeightList updated = shards_to_update();
    std::exception_ptr error;
    try {
      update_local_elements();
    } catch (...) {
      // The other ranks may already be gathering the updated weights.
      error = std::current_exception();
    }
    parallel_.weights.publish(updated, "optimizer.step()", has_same_copies);
    if (error) std::rethrow_exception(error);
    return;
  }
  const auto whole = make_weights_whole();
  prepare_sparse_step(optimizer_);
  step_unfused();
  if (whole) whole->keep_all();
}

void ManagedOptimizer::step_unfused() {
  shared_update_.stop_sharing();
  const RandomScope alike(RandomScope::Kind::Shared);  // For an optimizer that adds noise.
  optimizer_.step();
}

void ManagedOptimizer::update_local_elements() {
  const OnShards scope = on_shards();
  std::optional<PartsOfWeights> parts;
  if (is_own_optimizer(optimizer_)) parts.emplace(parallel_.weights);
  prepare_sparse_step(optimizer_);
  if (!can_fuse(optimizer_)) return step_unfused();
  step_sparse_weights(optimizer_);
  HostGroup* host = scope.has_shards() ? nullptr : parallel_.data.ranks().host_group();
  for (const auto& updates : begin_fused_step(optimizer_)) {
    if (host != nullptr && shared_update_.apply(*host, optimizer_, updates)) continue;
    apply_whole_updates(optimizer_, updates);
  }
}

at::Tensor ManagedOptimizer::evaluate(TrainingStep& step,
                                      const torch::optim::Optimizer::LossClosure& closure) {
  at::Tensor returned;
  const auto losses = step.run_closure([&] { returned = closure().detach(); });
  step.finish_gradients(last_reduction_);
  // A line search branches on the loss, so all ranks must see the same one.
  const at::Tensor mean = weighted_like_gradients(returned, losses);
  Communicator& ranks = parallel_.data.ranks();
  ranks.require_same("optimizer.step(closure)");
  ranks.all_reduce(mean, ReduceOp::Mean);
  return mean;
}

at::Tensor ManagedOptimizer::step(const torch::optim::Optimizer::LossClosure& closure) {
  if (!closure) {
    step();
    return {};
  }
  const auto step = lock_step(step_);
  step->before_training();
  if (step->is_joining())
    fail("optimizer.step(closure) cannot be used inside join_uneven_inputs()");
  register_weights(Arrival::BeforeForward);
  const auto autocast = AutocastState::current(step->job().state.device.type());
  const auto evaluate_as_outside = [&] {
    const at::AutoGradMode with_gradients(true);
    const AutocastScope as_outside(autocast);
    return evaluate(*step, closure);
  };
  if (is_element_wise(optimizer_)) {
    auto loss = evaluate_as_outside();
    update(*step);
    return loss;
  }
  const Settings& settings = step->settings();
  if (settings.scaler.enabled || settings.amp_level == AmpLevel::O2 || step->local_steps() > 0) {
    fail(
        "this optimizer may evaluate its closure in the middle of an update, which does not work "
        "with loss scaling, amp_level o2 or local SGD. Use bf16 at level o1.");
  }
  agree_on_update(*step);
  step->check_before_update();

  const auto plain = suspend_autocast(autocast.device);
  auto whole = make_weights_whole();
  auto first_loss = optimizer_.step([&] {
    // The closure trains, for which the weights need their usual layout.
    if (whole) whole->keep_all();
    whole.reset();
    auto loss = evaluate_as_outside();
    clip(*step);
    whole = make_weights_whole();
    return loss;
  });
  if (whole) whole->keep_all();
  whole.reset();
  step->record_update(optimizer_, /*was_applied=*/true);
  step->check_after_update();
  return first_loss;
}

void ManagedOptimizer::set_train_mode(bool trains) {
  if (!is_schedule_free(optimizer_.defaults())) return;
  constexpr std::string_view call = "the optimizer's train() or eval()";
  WeightStore& store = parallel_.weights;
  store.require_none_summoned(call);
  lock_step(step_)->job().world->require_same(
      fmt::format("optimizer.{}()", trains ? "train" : "eval"));
  if (steps_on_shards_) {
    {
      const OnShards scope = on_shards();
      detail::set_train_mode(optimizer_, trains);
    }
    WeightList sharded = store.find_all(registered_);
    std::erase_if(sharded, [](const Weight* weight) { return weight->sharded() == nullptr; });
    store.publish(sharded, call);
  } else {
    const auto whole = make_weights_whole();
    detail::set_train_mode(optimizer_, trains);
    if (whole) whole->keep_all();
  }
  forget_cast_weights();
}

void ManagedOptimizer::copy_state_from_first_rank() {
  if (std::exchange(local_updates_, 0) == 0) return;
  const Job& job = lock_step(step_)->job();
  Communicator& ranks = *job.groups.gradient;
  std::ostringstream saved;
  if (ranks.rank() == 0) {
    torch::serialize::OutputArchive archive;
    optimizer_.save(archive);
    archive.save_to(saved);
  }
  const std::string bytes = ranks.broadcast_bytes(std::move(saved).str(), 0);
  torch::serialize::InputArchive archive;
  archive.load_from(bytes.data(), bytes.size(), job.state.device);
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
  // Inside a window this clears copies, which the window notices at accel's next call.
  for (const at::Tensor& weight : weights()) {
    at::Tensor& gradient = weight.mutable_grad();
    if (set_to_none) gradient.reset();
    if (!gradient.defined()) continue;
    if (gradient.requires_grad()) gradient = gradient.detach();
    gradient.zero_();
  }
  // This frees the shards' gradients at once, rather than at accel's next call.
  static_cast<void>(parallel_.weights.hide_placeholders());
}

}  // namespace accel::detail

namespace accel {

void PreparedOptimizer::step(detail::CallSite site) const {
  const detail::AtCallSite here(site);
  optimizer_->step();
  optimizer_->after_step();
}

at::Tensor PreparedOptimizer::step(const torch::optim::Optimizer::LossClosure& closure,
                                   detail::CallSite site) const {
  const detail::AtCallSite here(site);
  auto loss = optimizer_->step(closure);
  optimizer_->after_step();
  return loss;
}

void PreparedOptimizer::zero_grad(bool set_to_none, detail::CallSite site) const {
  const detail::AtCallSite here(site);
  optimizer_->zero_grad(set_to_none);
}

void PreparedOptimizer::train(detail::CallSite site) const {
  const detail::AtCallSite here(site);
  optimizer_->set_train_mode(true);
}

void PreparedOptimizer::eval(detail::CallSite site) const {
  const detail::AtCallSite here(site);
  optimizer_->set_train_mode(false);
}

bool PreparedOptimizer::step_was_skipped() const { return optimizer_->step_was_skipped(); }

std::vector<torch::optim::OptimizerParamGroup>& PreparedOptimizer::param_groups() const {
  return optimizer_->optimizer().param_groups();
}

}  // namespace accel
