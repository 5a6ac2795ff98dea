#include "training/accumulation.hpp"

#include <algorithm>
#include <unordered_set>

#include "base/report.hpp"
#include "torch_internals/loss_graph.hpp"
#include "torch_internals/tensors.hpp"
#include "training/window_gradient.hpp"

namespace accel::detail {
namespace {

// A loop may skip a few windows. One that loses this many in a row has a mistake.
constexpr int64_t most_lost_windows = 16;

[[noreturn]] void refuse_unclear_loop(int64_t length, std::string_view what) {
  fail(
      "gradient_accumulation_steps is {}, but {}, so it is not clear where a micro-batch ends. "
      "Open `const auto scope = accelerator.accumulate();` at the top of the loop, and keep all "
      "backward() calls inside it.",
      length, what);
}

}  // namespace

// One that comes after a step takes part from the next micro-batch on.
void Accumulation::add_optimizer(const torch::optim::Optimizer& optimizer) {
  optimizers_[&optimizer] = {.micro_batch = current_.is_stepped ? micro_batches_ : -1,
                             .backward_calls = current_.backward_calls};
}

Accumulation::Start Accumulation::find_start(const at::Tensor& loss, const BatchInHand& batch) {
  if (length_ == 1 || current_.start == Start::None) return Start::Found;
  if (current_.backward_calls == 0) return current_.is_stepped ? Start::Found : Start::None;
  follow_clearing();
  if (current_.is_stepped && !awaits_another_optimizer(loss)) return Start::Found;
  if (current_.start != Start::Found) {
    if (window_.is_open())
      refuse_unclear_loop(length_, "backward() was called both inside and outside accumulate()");
    return Start::Closing;
  }
  return current_.is_stepped ? Start::None : find_start_without_step(batch);
}

// The loop has another loss, or skips the step, or accumulates by hand.
Accumulation::Start Accumulation::find_start_without_step(const BatchInHand& batch) {
  const bool has_batches = batch.loader != 0 && batch.loader == current_.batch.loader;
  const bool has_next_batch = has_batches && batch.serial != current_.batch.serial;
  if (window_.is_closed()) {
    if (has_batches) return has_next_batch ? Start::Found : Start::None;
    if (current_.backward_calls < earlier_backward_calls_) return Start::None;
    if (holds_gradients(/*with_new_groups=*/false))
      refuse_unclear_loop(length_, "the loop went on without optimizer.step()");
    return Start::Found;
  }
  if (has_next_batch && (current_.is_dropped || current_.has_question)) return Start::Found;
  if (has_next_batch || (!has_batches && current_.has_question && !current_.is_dropped))
    refuse_unclear_loop(length_, "the loop went on without optimizer.step()");
  return Start::None;
}

// In a GAN the generator's loss follows the critic's step, within one micro-batch.
bool Accumulation::awaits_another_optimizer(const at::Tensor& loss) const {
  if (optimizers_.size() == 1 || !loss.defined()) return false;
  std::unordered_set<void*> waiting;
  std::unordered_set<void*> stepped;
  for (const auto& [optimizer, steps] : optimizers_) {
    auto& weights = steps.micro_batch == micro_batches_ ? stepped : waiting;
    for (const auto& group : optimizer->param_groups()) {
      for (const at::Tensor& weight : group.params()) weights.insert(identity(weight));
    }
  }
  std::erase_if(waiting, [&](void* weight) { return stepped.contains(weight); });
  return !waiting.empty() && reaches_any(loss, waiting);
}

void Accumulation::begin_micro_batch(Start start, const BatchInHand& batch, bool ends_window) {
  if (start == Start::None) return;
  follow_clearing();
  if (window_.is_closed()) {
    ++windows_;
    if (window_.accumulates()) {
      for (Weight* weight : store_.all()) WindowGradient::of(*weight).expire();
    }
  }
  has_used_scopes_ = has_used_scopes_ || start == Start::Scope;
  earlier_backward_calls_ = current_.backward_calls;
  current_ = {.start = start, .batch = batch};
  ++micro_batches_;
  window_.begin_micro_batch(ends_window || start == Start::Closing);
}

void Accumulation::note_question() {
  if (window_.closes()) return;
  current_.has_question = has_asked_ = true;
}

void Accumulation::follow_clearing() {
  if (!window_.is_open()) return;
  bool dropped_any = false;
  bool has_unseen = false;
  for (Weight* weight : store_.all()) {
    dropped_any = WindowGradient::of(*weight).follow_clearing(/*spares=*/has_asked_) || dropped_any;
    has_unseen = has_unseen || WindowGradient::of(*weight).has_unseen();
  }
  if (!dropped_any || has_unseen) return;
  window_.drop_unseen();
  current_.is_dropped = true;
  if (std::exchange(last_dropped_window_, windows_) != windows_) ++windows_dropped_;
}

double Accumulation::before_backward(LossWeight loss_weight, const Window::Ranks& ranks,
                                     double loss_scale) {
  follow_clearing();
  const bool was_open = window_.is_open();
  const bool was_closed = window_.is_closed();
  const Window::Factors factors = window_.add_loss(loss_weight, ranks);
  ranks.meet();
  ++current_.backward_calls;
  for (auto& [optimizer, steps] : optimizers_) steps.groups = optimizer->param_groups().size();
  current_.is_dropped = false;
  apply(factors, was_open, loss_scale);
  if (was_closed && window_.accumulates()) {
    for (Weight* weight : store_.all())
      WindowGradient::of(*weight).restore(loss_scale / closing_scale_);
  }
  return factors.loss;
}

void Accumulation::apply(const Window::Factors& factors, bool was_open, double loss_scale) {
  reducer_.set_idle(window_.is_open());
  if (!was_open && !window_.is_open()) return;
  closing_scale_ = loss_scale;
  const bool expects_more = optimizers_.size() > 1 || earlier_backward_calls_ > 1;
  for (Weight* weight : store_.all()) {
    WindowGradient& gradient = WindowGradient::of(*weight);
    was_open ? gradient.hide() : gradient.open();
    if (factors.accumulated != 1) gradient.scale(factors.accumulated);
    if (!window_.is_open()) gradient.close(/*keeps_copy=*/expects_more);
  }
}

void Accumulation::after_backward() {
  if (!window_.accumulates()) return;
  for (Weight* weight : store_.all())
    window_.is_open() ? WindowGradient::of(*weight).collect() : WindowGradient::of(*weight).watch();
}

void Accumulation::close(const Window::Ranks& ranks, double loss_scale) {
  follow_clearing();
  const bool was_open = window_.is_open();
  apply(window_.close(ranks), was_open, loss_scale);
}

void Accumulation::note_step(const torch::optim::Optimizer& optimizer,
                             std::span<const at::Tensor> tensors) {
  if (length_ == 1) return;
  follow_clearing();
  const auto weights = store_.find_all(tensors);
  require_plain_steps(optimizers_.at(&optimizer), weights);
  current_.is_stepped = true;
  if (window_.is_open()) {
    window_.mark_seen();
    has_stepped_inside_ = true;
  }
  for (Weight* weight : weights)
    window_.is_open() ? WindowGradient::of(*weight).keep() : WindowGradient::of(*weight).release();
}

void Accumulation::require_plain_steps(Steps& steps, const WeightList& weights) {
  const bool repeats =
      steps.micro_batch == micro_batches_ && steps.backward_calls != current_.backward_calls;
  if (repeats && current_.start == Start::Found)
    refuse_unclear_loop(length_, "one optimizer stepped twice while another did not step");
  steps.micro_batch = micro_batches_;
  steps.backward_calls = current_.backward_calls;

  if (!window_.closes()) {
    if (std::exchange(steps.window, windows_) == windows_) return;
    if (++steps.windows_without_update <= most_lost_windows) return;
    fail(
        "an optimizer has made no update in {} accumulation windows, since its step() was never "
        "called in their last micro-batch. Count whole windows to decide when it trains.",
        most_lost_windows);
  }
  steps.windows_without_update = 0;
  const auto has_spared = [](Weight* weight) { return WindowGradient::of(*weight).has_spared(); };
  const bool may_be_meant = optimizers_.size() > 1 && current_.backward_calls > 1 &&
                            std::ranges::any_of(weights, has_spared);
  const bool loses_all = !has_stepped_inside_ && windows_dropped_ > std::max<int64_t>(windows_, 3);
  if (!may_be_meant && !loses_all) return;
  fail(
      "zero_grad() was called inside an accumulation window but step() was not, so it is not clear "
      "which gradients to keep. Call both in every micro-batch: they wait for the window.");
}

void Accumulation::drop_window() {
  for (Weight* weight : store_.all()) weight->drop_gradient();
  window_.drop_all();
  current_.is_dropped = true;
}

void Accumulation::start_afresh() {
  window_ = Window(length_);
  current_ = {};
  ++micro_batches_;
  reducer_.set_idle(false);
}

bool Accumulation::holds_gradients(bool with_new_groups) {
  std::vector<at::Tensor> trained;
  for (const auto& [optimizer, steps] : optimizers_) {
    const std::span groups(optimizer->param_groups());
    const size_t count = with_new_groups ? groups.size() : std::min(groups.size(), steps.groups);
    for (const auto& group : groups.first(count))
      trained.insert(trained.end(), group.params().begin(), group.params().end());
  }
  const auto weights = optimizers_.empty() ? store_.all() : store_.find_all(trained);
  return std::ranges::any_of(weights, [](Weight* weight) {
    if (WindowGradient::of(*weight).is_only_restored()) return false;
    return !is_cleared(weight->local().grad()) ||
           (weight->sharded() != nullptr && !is_cleared(weight->tensor().grad()));
  });
}

}  // namespace accel::detail
