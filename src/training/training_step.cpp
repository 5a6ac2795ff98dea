#include "training/training_step.hpp"

#include <ATen/ops/full.h>

#include "parallel/recomputation.hpp"
#include "torch_internals/autocast.hpp"
#include "torch_internals/tensors.hpp"
#include "training/debug_checks.hpp"

namespace accel::detail {

TrainingStep::TrainingStep(const Job& job, const Settings& settings)
    : settings_(settings),
      engine_(job, settings),
      window_(settings.gradient_accumulation_steps),
      scaling_(settings.scaler),
      batch_group_(std::make_shared<BatchGroup>(BatchGroup{.ranks = job.data_ranks})) {
  engine_.reducer().set_hook(make_comm_hook(settings, compression_));
}

void TrainingStep::record_update(torch::optim::Optimizer& optimizer, bool was_applied) {
  UpdateHistory& history = histories_[&optimizer];
  (was_applied ? history.applied_at : history.skipped_at) = ++update_clock_;
  awaits_update_ = false;
}

void TrainingStep::set_local_steps(int64_t steps) {
  local_steps_ = steps;
  engine_.set_local(steps > 0);
}

void TrainingStep::set_join(Join* join) {
  join_ = join;
  engine_.set_buffer_source(0);
}

bool TrainingStep::announce(TrainingCall call) {
  if (join_ == nullptr) return call.flag;
  call.in_micro_batch = in_micro_batch_;
  const bool flag = join_->announce(call).flag;
  engine_.set_buffer_source(join_->leader());
  return flag;
}

std::vector<int64_t> TrainingStep::places_where(c10::function_ref<bool(const Parameter&)> holds) {
  std::vector<int64_t> places;
  const auto parameters = engine_.parameters();
  for (int64_t place = 0; place < std::ssize(parameters); ++place) {
    if (holds(*parameters[place])) places.push_back(place);
  }
  return places;
}

void TrainingStep::enter_no_sync() {
  if (is_joining()) fail("no_sync() cannot be used inside join_uneven_inputs(). Use accumulate().");
  ++no_sync_depth_;
}

void TrainingStep::start_afresh() {
  const auto hidden = engine_.hide_placeholders();
  engine_.drop_gradients();
  scaling_.reset();
  window_ = Window(settings_.gradient_accumulation_steps);
  owes_reduction_ = false;
}

void TrainingStep::resume_after(int64_t closed_windows) {
  start_afresh();
  closed_windows_ = closed_windows;
  histories_.clear();
}

void TrainingStep::require_between_updates(std::string_view call) {
  if (!window_.is_at_boundary()) {
    fail(
        "{} was called inside an accumulation window, whose gradients would be lost. Call it after "
        "optimizer.step(), when sync_gradients() is true.",
        call);
  }
  const auto hidden = engine_.hide_placeholders();
  const auto has_gradient = [](const Parameter* parameter) {
    return parameter->weight.grad().defined() || parameter->original.grad().defined();
  };
  if (awaits_update_ && std::ranges::any_of(engine_.parameters(), has_gradient)) {
    fail(
        "{} was called between backward() and optimizer.step(), so the gradients would be lost. "
        "Call it after the step, or after zero_grad().",
        call);
  }
}

void TrainingStep::enter_micro_batch(bool ends_epoch) {
  if (in_micro_batch_) fail("accumulate() is already open. Open one scope per micro-batch.");
  ends_epoch = announce({.kind = TrainingCall::Kind::Accumulate, .flag = ends_epoch});
  in_micro_batch_ = true;
  ever_accumulated_ = true;
  reductions_before_micro_batch_ = reductions_;
  window_.begin_micro_batch(ends_epoch && settings_.sync_with_dataloader);
}

void TrainingStep::backward(const at::Tensor& loss, std::optional<double> weight,
                            bool retain_graph) {
  if (!loss.defined() || loss.numel() != 1) {
    fail("backward() needs a loss with one element, but was given {}. Take its mean.",
         describe(loss));
  }
  weight = admit_backward(weight);
  const auto hidden = engine_.hide_placeholders();
  warn_if_no_region_is_marked();
  const auto plain = suspend_autocast(engine_.device().type());
  const double factor = open_backward(weight);
  const auto run = [&] { run_backward(loss, factor, retain_graph); };
  if (window_.closes() && no_sync_depth_ == 0) return reduce(run);
  run_part(run);
}

void TrainingStep::backward_in_parts(std::optional<double> weight,
                                     const std::function<void(double)>& work) {
  weight = admit_backward(weight);
  const auto hidden = engine_.hide_placeholders();
  const double factor = open_backward(weight);
  engine_.add_stage_gradients([&] { work(factor); });
  warn_if_no_region_is_marked();
  if (window_.closes() && no_sync_depth_ == 0) reduce([] {});
}

void TrainingStep::run_part(const std::function<void()>& backward) {
  const auto plain = suspend_autocast(engine_.device().type());
  owes_reduction_ = true;
  engine_.accumulate_gradients(backward, /*may_send=*/no_sync_depth_ == 0);
}

std::optional<double> TrainingStep::admit_backward(std::optional<double> weight) {
  if (weight && no_sync_depth_ > 0 && (!in_micro_batch_ || window_.closes())) {
    fail("backward() cannot weigh a loss across ranks under no_sync(). Use accumulate() instead.");
  }
  engine_.require_none_summoned("backward()");
  if (is_joining()) {
    // Ranks that have finished give the weight 0. Inside a window, each has its own gradients.
    weight = weight.value_or(1);
    announce({.kind = TrainingCall::Kind::Backward,
              .parameters = places_where([&](const Parameter& parameter) {
                return !window_.is_open() && !parameter.original.grad().defined();
              })});
  }
  return weight;
}

void TrainingStep::warn_if_no_region_is_marked() {
  if (settings_.activation_checkpointing == true && !has_marked_region_) {
    about_regions_(
        "activation_checkpointing is on, but the model marks no region to recompute. In its "
        "forward(), replace `x = block(x)` by `x = accel::checkpoint(block, x)`.");
  }
}

double TrainingStep::open_backward(std::optional<double> weight) {
  if (!in_micro_batch_) begin_lone_micro_batch();
  // A rank that is still in forward joins exchanges, but has not got its window ready for the
  // gradients that they would bring.
  const bool sends = no_sync_depth_ == 0 && (window_.closes() || engine_.mixes_early());
  if (sends && engine_.sharding() != nullptr) engine_.ranks().require_same("backward()");
  restart_segments();
  awaits_update_ = true;

  const bool was_open = window_.is_open();
  const bool was_closed = window_.is_closed();
  const auto factors = window_.add_loss(weight, exchanges());
  scaling_.scale(engine_);
  apply(factors, was_open, was_closed);
  last_loss_factor_ = factors.loss;
  return factors.loss * scaling_.factor();
}

void TrainingStep::begin_lone_micro_batch() {
  if (settings_.gradient_accumulation_steps > 1 && !ever_accumulated_) {
    about_scope_(fmt::format(
        "gradient_accumulation_steps is {}, but backward() was called outside accumulate(), so "
        "every batch makes an update. Open `const auto scope = accelerator.accumulate();` at the "
        "top of the loop.",
        settings_.gradient_accumulation_steps));
  } else if (window_.is_open()) {
    about_early_close_("backward() was called outside accumulate(), which closes the open window");
  }
  reductions_before_micro_batch_ = reductions_;
  window_.begin_micro_batch(/*force_close=*/true);
}

void TrainingStep::run_backward(const at::Tensor& loss, double factor, bool retain_graph) {
  // A mean over no items is NaN, and stays NaN when multiplied by 0.
  if (factor == 0) {
    if (batch_group_->has_mixed) backward_for_other_ranks(loss, retain_graph);
    return;
  }
  // A scale that an fp16 loss cannot hold becomes infinite here, and so is backed off.
  const auto dtype = c10::promoteTypes(loss.scalar_type(), at::kFloat);
  loss.backward(at::full(loss.sizes(), factor, loss.options().dtype(dtype)).to(loss.dtype()),
                retain_graph);
}

Window::Ranks TrainingStep::exchanges() {
  const auto by = [this](ReduceOp op, const char* call) {
    return [this, op, call](double weight) {
      engine_.gradient_ranks().require_same(call);
      return engine_.gradient_ranks().all_reduce_number(weight, op);
    };
  };
  Window::Ranks ranks{
      .mean =
          by(ReduceOp::Mean, "backward(), with a weight or at the end of an accumulation window")};
  if (batch_group_->has_mixed || engine_.mixes_early())
    ranks.max = by(ReduceOp::Max, "backward(), with a weight");
  return ranks;
}

void TrainingStep::apply(const Window::Factors& factors, bool was_open, bool was_closed) {
  if (was_open) {
    if (const auto name = engine_.find_cleared_gradient()) {
      about_clearing_(fmt::format(
          "the gradient of {} was cleared inside an accumulation window, so earlier micro-batches "
          "are lost. Call zero_grad() on the prepared optimizer, which waits for the window.",
          *name));
    }
  }
  if (factors.accumulated != 1) engine_.scale_gradients(factors.accumulated);
  if (window_.is_open() && !was_open) engine_.set_gradients_aside();
  if (was_open && !window_.is_open()) engine_.restore_gradients();
  if (!window_.is_closed() || was_closed) return;
  ++closed_windows_;
  ++own_windows_;
}

void TrainingStep::reduce(const std::function<void()>& backward) {
  const auto plain = suspend_autocast(engine_.device().type());
  // BatchNorm's collectives and the buckets use two communicators. Ranks need not launch on those
  // in one order, without which NCCL can deadlock.
  if (batch_group_->has_mixed && !engine_.device().is_cpu()) engine_.reducer().stop_overlapping();
  engine_.reduce_gradients(backward, scaling_.factor());
  // The scaler expects overflows, and skips their updates.
  if (settings_.debug && !settings_.scaler.enabled) require_finite_gradients(engine_);
  scaling_.unscale(engine_);
  if (settings_.broadcast_buffers && !engine_.is_local()) engine_.broadcast_buffers();
  owes_reduction_ = false;
  ++reductions_;
}

void TrainingStep::finish_gradients() {
  engine_.require_none_summoned("a step or clipping");
  const auto hidden = engine_.hide_placeholders();
  if (is_joining() && !owes_reduction_ && engine_.has_local_gradients()) {
    fail("inside join_uneven_inputs(), gradients must come from accelerator.backward(loss)");
  }
  if (!window_.is_closed()) {
    const bool was_open = window_.is_open();
    if (!was_open && settings_.gradient_accumulation_steps > 1 && engine_.has_local_gradients()) {
      fail(
          "these gradients did not come from accelerator.backward(), so they cannot be averaged "
          "over the accumulation window. Replace loss.backward() by accelerator.backward(loss).");
    }
    apply(window_.close(exchanges()), was_open, false);
    owes_reduction_ = true;
  }
  if (owes_reduction_ || engine_.has_local_gradients()) reduce([] {});
}

void TrainingStep::finish_gradients(int64_t& last_seen) {
  finish_gradients();
  if (reductions_ == last_seen) {
    const auto hidden = engine_.hide_placeholders();
    engine_.distrust_gradients();
    reduce([] {});
  }
  last_seen = reductions_;
}

void TrainingStep::clear_gradients(std::span<const at::Tensor> weights, bool set_to_none,
                                   int64_t last_seen) {
  if (window_.is_open()) return engine_.drop_set_aside(weights);
  // In a GAN's closing micro-batch the discriminator's backward has closed the window, while the
  // generator's is yet to come and must find what earlier micro-batches accumulated.
  const bool has_stepped = last_seen > reductions_before_micro_batch_;
  if (in_micro_batch_ && window_.closes() && window_.expects_backward() && !has_stepped) return;
  awaits_update_ = awaits_update_ && set_to_none;
  for (const at::Tensor& weight : weights) {
    at::Tensor& gradient = weight.mutable_grad();
    if (set_to_none) {
      gradient.reset();
    } else if (gradient.defined()) {
      if (gradient.requires_grad()) gradient = gradient.detach();
      gradient.zero_();
    }
  }
}

}  // namespace accel::detail
