#include "training/training_step.hpp"

#include <ATen/ops/full.h>

#include <algorithm>

#include "comm/differentiable.hpp"
#include "parallel/repeated_weights.hpp"
#include "rewrite/recomputation.hpp"
#include "torch_internals/autocast.hpp"
#include "torch_internals/autograd.hpp"
#include "torch_internals/loss_graph.hpp"
#include "torch_internals/tensors.hpp"
#include "training/debug_checks.hpp"

namespace accel::detail {
namespace {

double mean_weight(DataParallel& data, LossWeight total) {
  if (data.ranks().size() == 1) return total.value;
  constexpr uint32_t counts_items = 1;
  constexpr uint32_t counts_batches = 2;
  const uint32_t kind = total.counts_items() ? counts_items : counts_batches;
  const Vote all = data.meet_for_backward(
      "backward(), with a weight, a cross_entropy or at the end of an accumulation window",
      "Give all ranks the same kind of loss, or pass backward() a weight on all.",
      {.sum = total.value, .flags = total.value > 0 ? kind : 0});
  if (all.flags == (counts_items | counts_batches)) {
    fail(
        "backward() was given a weight or a cross_entropy on some ranks, and another kind of loss "
        "on others, so it cannot tell how much each counts. Pass it a weight on all ranks.");
  }
  return all.sum / data.ranks().size();
}

}  // namespace

TrainingStep::TrainingStep(Parallelism& parallel, const Settings& settings)
    : settings_(settings),
      weights_(parallel.weights),
      data_(parallel.data),
      models_(parallel.models),
      accumulation_(parallel, settings.gradient_accumulation_steps,
                    settings.sum_over_micro_batches),
      scaling_(settings.scaler),
      batch_group_(std::make_shared<BatchGroup>(BatchGroup{.ranks = job().groups.statistics})) {
  data_.reducer().set_hook(make_comm_hook(settings, compression_));
  // The scaler expects overflows, and skips their updates.
  if (settings.debug && !settings.scaler.enabled) watch_for_bad_gradients(weights_);
}

void TrainingStep::record_update(torch::optim::Optimizer& optimizer, bool was_applied) {
  updates_.record(optimizer, was_applied);
  awaits_update_ = false;
}

void TrainingStep::set_local_steps(int64_t steps) {
  local_steps_ = steps;
  data_.set_local(steps > 0);
}

void TrainingStep::set_join(Join* join) {
  join_ = join;
  buffer_sources_ = {};
}

TrainingCall TrainingStep::announce(TrainingCall call) {
  if (join_ == nullptr) return call;
  call.in_micro_batch = in_micro_batch_;
  call = join_->announce(call);
  buffer_sources_ = {
      .leader = join_->leader(), .weight = join_->is_following() ? 0. : 1., .are_uneven = true};
  return call;
}

std::vector<int64_t> TrainingStep::weight_indices_if(
    c10::function_ref<bool(const Weight&)> matches) {
  std::vector<int64_t> indices;
  const WeightList weights = weights_.all();
  for (int64_t index = 0; index < std::ssize(weights); ++index) {
    if (matches(*weights[index])) indices.push_back(index);
  }
  return indices;
}

void TrainingStep::enter_no_sync() {
  if (is_joining()) fail("no_sync() cannot be used inside join_uneven_inputs(). Use accumulate().");
  ++no_sync_depth_;
}

void TrainingStep::start_afresh() {
  const auto hidden = weights_.hide_placeholders();
  data_.drop_gradients();
  scaling_.reset();
  accumulation_.start_afresh();
  owes_reduction_ = awaits_update_ = false;
}

void TrainingStep::resume_after(int64_t closed_windows) {
  start_afresh();
  closed_windows_ = closed_windows;
  updates_.forget_steps();
}

bool TrainingStep::awaits_update() {
  if (!awaits_update_) return false;
  const auto hidden = weights_.hide_placeholders();
  return accumulation_.has_gradients();
}

void TrainingStep::require_between_updates(std::string_view call) {
  if (!window().is_at_boundary()) {
    fail(
        "{} was called inside an accumulation window, whose gradients would be lost. Call it after "
        "optimizer.step(), when sync_gradients() is true.",
        call);
  }
  if (awaits_update()) {
    fail(
        "{} was called between backward() and optimizer.step(), so the gradients would be lost. "
        "Call it after the step, or after zero_grad().",
        call);
  }
}

void TrainingStep::enter_micro_batch(const BatchInHand& batch) {
  if (in_micro_batch_) fail("accumulate() is already open. Open one scope per micro-batch.");
  const bool ends_epoch =
      announce({.kind = TrainingCall::Kind::Accumulate, .flag = batch.is_last}).flag;
  const auto hidden = weights_.hide_placeholders();
  accumulation_.begin_micro_batch(Accumulation::Start::Scope, batch,
                                  ends_epoch && settings_.sync_with_dataloader);
  in_micro_batch_ = true;
}

void TrainingStep::backward(const at::Tensor& loss, std::optional<double> weight, bool retain_graph,
                            const BatchInHand& batch, const WeightUpdate& update) {
  if (!loss.defined() || loss.numel() != 1) {
    fail("backward() needs a loss with one element, but was given {}. Take its mean.",
         describe(loss));
  }
  before_training();
  models_.require_some_split();
  models_.require_divided_sequence();
  models_.stop_waiting(nullptr, loss);
  weights_.require_none_summoned("backward()");
  const auto hidden = weights_.hide_placeholders();
  warn_if_no_region_is_marked();
  const auto plain = suspend_autocast(job().state.device.type());
  const double factor = open_backward(loss, weight, batch);
  const auto run = [&] { guard([&] { run_backward(loss, factor, retain_graph); }); };
  if (update && can_update_in_backward(factor)) {
    update_in_backward(run, update);
  } else {
    window().closes() && no_sync_depth_ == 0 ? reduce(run) : run_part(run);
  }
  accumulation_.after_backward();
}

bool TrainingStep::can_update_in_backward(double factor) {
  if (weights_.sharding() != nullptr || settings_.gradient_accumulation_steps > 1 ||
      settings_.gradient_clipping > 0 || settings_.scaler.enabled || settings_.debug ||
      settings_.comm_hook != DDPCommunicationHookType::NO || data_.is_local() || is_joining() ||
      no_sync_depth_ > 0 || job().groups.pipeline->size() > 1)
    return false;
  // A rank without samples runs no backward.
  const bool is_apart = factor == 0 || owes_reduction_;
  return job().world->require_same("lomo_backward()", {}, {.flags = is_apart ? 1U : 0U}).flags == 0;
}

void TrainingStep::update_in_backward(const std::function<void()>& backward,
                                      const WeightUpdate& update) {
  // A bias can have its gradient before its region is recomputed, and must then wait.
  WeightList waiting;
  const auto update_waiting = [&](bool is_last) {
    for (Weight* weight : std::exchange(waiting, {})) {
      if (!is_last && is_needed_for_recomputation(weight->tensor())) {
        waiting.push_back(weight);
        continue;
      }
      update(weight->tensor());
      weight->drop_gradient();
    }
  };
  const auto diverted = weights_.divert_gradients([&](Weight& weight) {
    average_at_once(job().groups, *waiting.emplace_back(&weight));
    update_waiting(/*is_last=*/false);
  });
  backward();
  update_waiting(/*is_last=*/true);
  models_.average_buffers(std::exchange(buffer_sources_, {}));
  ++reductions_;
}

void TrainingStep::backward_in_parts(std::optional<double> weight, const BatchInHand& batch,
                                     bool has_stages, const std::function<void(double)>& work) {
  before_training();
  models_.require_some_split();
  weights_.require_none_summoned("backward()");
  const auto hidden = weights_.hide_placeholders();
  const double factor = open_backward({}, weight, batch);
  guard([&] { has_stages ? add_stage_gradients(weights_, [&] { work(factor); }) : work(factor); });
  guard([&] { models_.require_divided_sequence(); });
  warn_if_no_region_is_marked();
  if (window().closes() && no_sync_depth_ == 0) reduce([] {});
  accumulation_.after_backward();
}

void TrainingStep::guard(const std::function<void()>& backward) {
  try {
    backward();
  } catch (...) {
    accumulation_.drop_window();
    throw;
  }
}

void TrainingStep::run_part(const std::function<void()>& backward) {
  const auto plain = suspend_autocast(job().state.device.type());
  owes_reduction_ = true;
  data_.accumulate_gradients(backward, /*may_send=*/no_sync_depth_ == 0);
}

std::vector<TrainingStep::WeightedLoss> TrainingStep::run_closure(
    const std::function<void()>& closure) {
  const bool accumulates = in_micro_batch_
                               ? window().accumulates()
                               : settings_.gradient_accumulation_steps > 1 &&
                                     (!accumulation_.has_used_scopes() || window().is_open());
  if (accumulates) {
    fail(
        "optimizer.step(closure) cannot accumulate gradients, since the closure sees one "
        "micro-batch. Set gradient_accumulation_steps to 1.");
  }
  std::vector<WeightedLoss> losses;
  closure_losses_ = &losses;
  const auto leave = c10::make_scope_exit([&] { closure_losses_ = nullptr; });
  closure();
  return losses;
}

bool TrainingStep::averages_losses() const {
  return data_.ranks().size() > 1 || settings_.gradient_accumulation_steps > 1;
}

LossWeight TrainingStep::weight_of(const at::Tensor& loss, std::optional<double> given,
                                   const BatchInHand& batch) const {
  using enum LossWeight::Kind;
  const bool may_exchange = no_sync_depth_ == 0 || !window().closes();
  if (given && !may_exchange) {
    fail("backward() cannot weigh a loss across ranks under no_sync(). Use accumulate() instead.");
  }
  const auto own_rows = static_cast<double>(batch.rows);
  const auto rows = batch.loader != 0 ? std::optional(own_rows) : std::nullopt;
  // A loss over gathered rows has no padding in it, and counts on every rank as in a full batch.
  const bool is_padding =
      batch.padding_rows > 0 && !(loss.defined() && has_rows_only_from(loss, collective_node_mark));
  const double share = is_padding ? batch.real_share() : 1;
  if (given) return {.kind = Given, .value = share == 0 ? 0 : *given * share, .rows = rows};
  const auto targets =
      loss.defined() && may_exchange && averages_losses() ? count_targets(loss) : std::nullopt;
  if (targets) {
    return {.kind = Counted,
            .value = targets->count * share,
            .is_partial = targets->is_partial,
            .rows = rows};
  }
  return {.kind = rows ? Rows : Equal,
          .value = own_rows,
          .rows = rows,
          .mean = data_.is_local() ? own_rows : batch.mean_rows,
          .is_uniform = !batch.is_uneven};
}

void TrainingStep::warn_if_no_region_is_marked() {
  if (settings_.activation_checkpointing == true && !has_marked_region_ &&
      !models_.may_recompute_nothing()) {
    about_regions_(
        "activation_checkpointing is on, but the model marks no region to recompute, and no call "
        "of it as model(x) has run repeated blocks. Name the modules in recompute_modules, or "
        "replace `x = block(x)` in its forward() by `x = accel::checkpoint(block, x)`.");
  }
}

double TrainingStep::open_backward(const at::Tensor& loss, std::optional<double> weight,
                                   const BatchInHand& batch) {
  data_.settle_plain_gradients();
  if (std::exchange(noted_weights_, weights_.count_added()) != weights_.count_added())
    std::ranges::for_each(weights_.all(), &Weight::note_backward);
  begin_micro_batch_if_due(loss, batch);
  const LossWeight counted = weight_of(loss, weight, batch);
  if (batch_group_->may_have_mixed && !batch_group_->has_mixed && loss.defined())
    batch_group_->has_mixed = has_node(loss, exchange_node_mark);
  if (!is_joining()) {
    buffer_sources_ = {.leader = batch.first_with_rows,
                       .weight = static_cast<double>(batch.rows),
                       .are_uneven = batch.is_uneven};
  }
  data_.expect_backward(no_sync_depth_ == 0 && (window().closes() || data_.reduces_early()));
  restart_segments();
  awaits_update_ = true;

  const bool was_closed = window().is_closed();
  // In a closed window the scaler goes last. Its write to a shard that is empty or all zeros would
  // look like the program's clearing.
  if (!was_closed) scaling_.scale(weights_);
  const double factor = accumulation_.before_backward(counted, exchanges(), scaling_.factor()) *
                        (settings_.sum_over_ranks ? data_.ranks().size() : 1);
  scaling_.scale(weights_);
  if (!was_closed) count_window();
  if (closure_losses_ != nullptr && loss.defined())
    closure_losses_->push_back({loss.detach(), factor});
  return factor * scaling_.factor();
}

void TrainingStep::begin_micro_batch_if_due(const at::Tensor& loss, const BatchInHand& batch) {
  using Start = Accumulation::Start;
  Start start = Start::None;
  if (!in_micro_batch_ && (join_ == nullptr || !join_->is_following()))
    start = closure_losses_ != nullptr ? Start::Closing : accumulation_.find_start(loss, batch);
  bool ends_epoch = batch.is_last;
  if (is_joining()) {
    // Inside a window, each rank has its own gradients.
    const TrainingCall agreed = announce({.kind = TrainingCall::Kind::Backward,
                                          .flag = ends_epoch,
                                          .numbers = {static_cast<double>(start)},
                                          .parameters = weight_indices_if([&](const Weight& one) {
                                            return !window().is_open() &&
                                                   !one.local().grad().defined() &&
                                                   !one.tensor().grad().defined();
                                          })});
    start = static_cast<Start>(agreed.numbers.at(0));
    ends_epoch = agreed.flag;
  }
  accumulation_.begin_micro_batch(start, batch, ends_epoch && settings_.sync_with_dataloader);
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
  // A rank that is still in forward serves requests, but has not got its window ready for the
  // gradients that they would bring. So no rank may ask before all have left forward.
  Window::Ranks ranks{.mean = [this](LossWeight total) { return mean_weight(data_, total); },
                      .meet = [this] { data_.meet_if_sharded(); },
                      .are_uneven = is_joining()};
  if (!batch_group_->has_mixed && !data_.reduces_early()) return ranks;
  ranks.max = [this](double weight) {
    return data_
        .meet_for_backward("backward(), with a weight or a cross_entropy", {}, {.max = weight})
        .max;
  };
  return ranks;
}

void TrainingStep::count_window() {
  if (!window().is_closed()) return;
  ++closed_windows_;
  ++own_windows_;
}

void TrainingStep::reduce(const std::function<void()>& backward) {
  const auto plain = suspend_autocast(job().state.device.type());
  // BatchNorm's collectives and the buckets use two communicators. Ranks need not launch on those
  // in one order, without which NCCL can deadlock.
  if (batch_group_->has_mixed && !job().state.device.is_cpu()) data_.stop_overlapping();
  BufferSources sources = buffer_sources_;
  sources.have_same_fingerprint = data_.reduce_gradients(backward, scaling_.factor(), [&] {
    return fingerprint_buffers(models_.averaged_buffers(/*are_strided=*/true));
  });
  average_repeated_gradients(weights_);
  if (settings_.debug && !settings_.scaler.enabled)
    require_finite_gradients(weights_, data_.ranks());
  scaling_.unscale(weights_);
  if (!data_.is_local()) models_.average_buffers(sources);
  if (!is_joining()) buffer_sources_ = {};
  owes_reduction_ = false;
  ++reductions_;
}

void TrainingStep::finish_gradients() {
  weights_.require_none_summoned("a step or clipping");
  const auto hidden = weights_.hide_placeholders();
  data_.settle_plain_gradients();
  if (is_joining() && !owes_reduction_ && data_.has_local_gradients()) {
    fail("inside join_uneven_inputs(), gradients must come from accelerator.backward(loss)");
  }
  if (!window().is_open() && !window().is_closed() && settings_.gradient_accumulation_steps > 1 &&
      data_.has_local_gradients()) {
    fail(
        "these gradients did not come from accelerator.backward(), so they cannot be averaged "
        "over the accumulation window. Replace loss.backward() by accelerator.backward(loss).");
  }
  if (!window().is_closed()) {
    data_.expect_backward(/*sends=*/true);
    accumulation_.close(exchanges(), scaling_.factor());
    count_window();
    owes_reduction_ = true;
  }
  if (owes_reduction_ || data_.has_local_gradients()) reduce([] {});
}

void TrainingStep::finish_gradients(int64_t& last_seen) {
  finish_gradients();
  if (reductions_ == last_seen) {
    const auto hidden = weights_.hide_placeholders();
    data_.distrust_gradients();
    reduce([] {});
  }
  last_seen = reductions_;
}

bool TrainingStep::agree_on_update(std::string_view operation, std::string_view remedy,
                                   int64_t fingerprint) {
  Communicator& ranks = data_.is_local() ? data_.ranks() : *job().world;
  const bool has_edits = ranks.size() > 1 && replica_check_.has_edits(weights_);
  const Vote all = ranks.require_same(operation, remedy,
                                      {.fingerprint = fingerprint, .flags = has_edits ? 1U : 0U});
  any_rank_has_edits_ = all.flags != 0;
  return all.fingerprint != Vote::differs;
}

void TrainingStep::check_before_update() {
  if (!data_.is_local())
    replica_check_.before_update(weights_, any_rank_has_edits_, settings_.debug);
}

void TrainingStep::check_after_update() {
  if (!data_.is_local()) replica_check_.after_update(weights_, settings_.debug);
}

void TrainingStep::average_models(const WeightList& weights) {
  data_.average_weights(weights);
  models_.average_buffers(buffer_sources_);
}

void TrainingStep::check_before_save(std::string_view call) {
  if (data_.is_local()) return;
  require_identical_replicas(weights_, call, settings_.debug);
  models_.average_buffers(buffer_sources_);
}

}  // namespace accel::detail
