#include <accel/accelerator.hpp>

#include <c10/util/ScopeExit.h>

#include <set>

#include "api/forwarding.hpp"
#include "api/randomness.hpp"
#include "api/runtime.hpp"
#include "data/loader.hpp"
#include "parallel/whole_weights.hpp"
#include "state/connection.hpp"
#include "torch_internals/autocast.hpp"
#include "torch_internals/profiler.hpp"
#include "torch_internals/tensors.hpp"
#include "training/batch_size_search.hpp"
#include "training/clipping.hpp"

namespace accel {
namespace {

using detail::fail;

Accelerator* current = nullptr;
detail::Runtime* current_runtime = nullptr;

std::unique_ptr<detail::Runtime> start(const Options& options, std::optional<int> communicator,
                                       detail::CallSite site) {
  const detail::AtCallSite here(site);
  if (current != nullptr) {
    fail("an Accelerator already exists. Use Accelerator::instance(), or destroy it first.");
  }
  const auto environment = detail::read_environment();
  auto runtime = std::make_unique<detail::Runtime>();
  runtime->settings = detail::resolve_settings(options, environment);
  if (const auto seed = runtime->settings.seed) set_seed(*seed);
  runtime->job = detail::join_job(runtime->settings, environment, communicator);
  runtime->parallel = std::make_unique<detail::Parallelism>(runtime->job, runtime->settings);
  runtime->step = std::make_shared<detail::TrainingStep>(*runtime->parallel, runtime->settings);
  set_up_rewrites(*runtime);
  runtime->parallel->models.after_layout = [&live = *runtime] {
    live.optimizers.for_each([](auto& optimizer) { optimizer.adopt_state(/*is_partial=*/false); });
  };
  runtime->checkpointer = std::make_unique<detail::Checkpointer>(runtime->settings.checkpoints,
                                                                 runtime->job.state.device);
  runtime->step->before_training = [&live = *runtime] {
    if (live.checkpointer->is_loading()) live.checkpointer->finish_loading(live.training_state());
  };
  runtime->trackers = std::make_unique<detail::Trackers>(runtime->settings.tracking,
                                                         runtime->job.state.process_index == 0);
  runtime->passes->are_ranks_in_step = [held = std::weak_ptr(runtime->step)] {
    const auto step = held.lock();
    return step && !step->is_joining() && step->local_steps() == 0;
  };
  detail::start_randomness(*runtime);
  runtime->skip_setup();
  current_runtime = runtime.get();
  return runtime;
}

// A scope may outlive the Accelerator.
std::function<void()> leave_by(const std::shared_ptr<detail::TrainingStep>& step,
                               void (detail::TrainingStep::*leave)()) {
  return [step = std::weak_ptr(step), leave] {
    if (const auto alive = step.lock()) std::invoke(leave, *alive);
  };
}

void require_unsharded(std::string_view call, const detail::Settings& settings) {
  if (settings.sharding.strategy == ShardingStrategy::NO_SHARD) return;
  fail("{} works on whole weights and gradients, so it needs the sharding_strategy NO_SHARD", call);
}

void require_limit(std::string_view call, double limit) {
  if (!(limit >= 0)) fail("{} was given the limit {}, but needs 0 or more", call, limit);
}

void announce_clipping(detail::TrainingStep& step, detail::TrainingCall::Kind kind,
                       const std::vector<at::Tensor>& weights,
                       std::initializer_list<double> numbers) {
  if (!step.is_joining()) return;
  std::set<void*> clipped;
  for (const at::Tensor& weight : weights) clipped.insert(detail::identity(weight));
  step.announce({.kind = kind,
                 .numbers = numbers,
                 .parameters = step.weight_indices_if([&](const auto& weight) {
                   return clipped.contains(detail::identity(weight.tensor()));
                 })});
}

}  // namespace

detail::Runtime* detail::live_runtime() { return current_runtime; }

Accelerator::Accelerator(const Options& options, detail::CallSite site)
    : Preparing(start(options, std::nullopt, site)) {
  current = this;
}

Accelerator::Accelerator(detail::LentCommunicator communicator, const Options& options,
                         detail::CallSite site)
    : Preparing(start(options, communicator.handle, site)) {
  current = this;
}

// NOLINTNEXTLINE(*-exception-escape): it only reaches generators that it has used before.
Accelerator::~Accelerator() {
  if (detail::is_forked_child()) return;
  detail::stop_randomness();
  runtime().optimizers.for_each([](detail::ManagedOptimizer& optimizer) { optimizer.release(); });
  // The other ranks may be waiting for this one's part of a save.
  runtime().checkpointer.reset();
  if (use_distributed()) runtime().job.world->watch().leave();
  detail::Rewrites::set_default(nullptr);
  current = nullptr;
  current_runtime = nullptr;
}

Accelerator& Accelerator::instance() {
  if (current == nullptr) fail("there is no Accelerator. Construct one first.");
  return *current;
}

Scope Accelerator::accumulate(detail::CallSite site) {
  const detail::AtCallSite here(site);
  runtime().step->enter_micro_batch(runtime().passes->begin_micro_batch());
  return Scope(leave_by(runtime().step, &detail::TrainingStep::leave_micro_batch));
}

Scope Accelerator::no_sync() {
  runtime().step->enter_no_sync();
  return Scope(leave_by(runtime().step, &detail::TrainingStep::leave_no_sync));
}

bool Accelerator::sync_gradients() const {
  runtime().step->accumulation().note_question();
  return runtime().step->window().closes();
}

int64_t Accelerator::gradient_accumulation_steps() const {
  return runtime().settings.gradient_accumulation_steps;
}

bool Accelerator::end_of_dataloader() const { return runtime().passes->batch_in_hand().is_last; }

void Accelerator::backward(const at::Tensor& loss, const BackwardOptions& options,
                           detail::CallSite site) {
  const detail::AtCallSite here(site);
  run_backward(loss, options, nullptr);
}

void Accelerator::lomo_backward(const at::Tensor& loss, std::optional<double> learning_rate,
                                detail::CallSite site) {
  const detail::AtCallSite here(site);
  auto optimizers = runtime().optimizers.all();
  std::erase_if(optimizers, [](const auto& one) { return !detail::is_lomo(one->optimizer()); });
  if (optimizers.empty())
    detail::fail("lomo_backward() needs a prepared accel::Lomo or accel::AdaLomo");
  using torch::optim::Optimizer;
  std::unordered_map<void*, std::pair<Optimizer*, torch::optim::OptimizerOptions*>> owners;
  for (const auto& managed : optimizers) {
    for (auto& group : managed->optimizer().param_groups()) {
      if (learning_rate) group.options().set_lr(*learning_rate);
      for (const at::Tensor& weight : group.params())
        owners.try_emplace(detail::identity(weight), &managed->optimizer(), &group.options());
    }
  }
  detail::WeightStore& store = runtime().parallel->weights;
  const auto is_owned = [&](const detail::Weight* weight) {
    return !weight->tensor().requires_grad() || owners.contains(detail::identity(weight->tensor()));
  };
  const std::function<void(const at::Tensor&)> update = [&](const at::Tensor& weight) {
    std::optional<detail::PartsOfWeights> parts;
    if (store.find(weight)->layout().cut) parts.emplace(store);
    const auto [optimizer, options] = owners.at(detail::identity(weight));
    detail::update_by_lomo(*optimizer, *options, weight);
  };
  run_backward(loss, {}, std::ranges::all_of(store.all(), is_owned) ? update : nullptr);
  for (const auto& managed : optimizers) {
    managed->step();
    managed->after_step();
    managed->zero_grad(/*set_to_none=*/true);
  }
}

void Accelerator::run_backward(const at::Tensor& loss, const BackwardOptions& options,
                               const std::function<void(const at::Tensor&)>& update) {
  if (!runtime().step->is_joining()) runtime().passes->require_all_ranks("backward()");
  runtime().follow_changes(detail::Arrival::AfterForward);
  detail::require_mixed_precision(runtime(), loss);
  runtime().step->backward(loss, options.weight, options.retain_graph,
                           runtime().passes->train_on_batch(), update);
}

void Accelerator::backward_from(const at::Tensor& output, const at::Tensor& gradient,
                                detail::CallSite site) {
  if (!output.defined() || !gradient.defined() || gradient.dim() == 0 ||
      gradient.sizes() != output.sizes()) {
    fail(
        "backward(output, gradient) needs a gradient of the output's shape, with one dim or more, "
        "but was given {} and {}. To weigh a loss by a count, pass count.item<double>().",
        detail::describe(output), detail::describe(gradient));
  }
  const auto plain = detail::suspend_autocast(device().type());
  const at::Tensor product = (output * gradient.detach().to(output.device()).conj()).sum();
  backward(product.is_complex() ? at::real(product) : product, {}, site);
}

at::Tensor Accelerator::run_pipeline(detail::ManagedModel& model,
                                     const detail::PipelineCall& call) {
  const bool trains = at::GradMode::is_enabled();
  if (trains) runtime().passes->require_all_ranks("pipeline_step()");
  if (runtime().step->is_joining())
    fail("pipeline_step() cannot be used inside join_uneven_inputs()");
  detail::follow_changes_before_training();
  // The loss function may call another model, and only the last stage runs that.
  if (state().mesh.size(Axis::Pipeline) > 1 || trains)
    runtime().parallel->models.stop_waiting(&model);
  return runtime().pipeline.run(
      *runtime().step, runtime().forward_mode(model), model, call,
      trains ? runtime().passes->train_on_batch() : detail::BatchInHand());
}

at::Tensor Accelerator::clip_grad_norm_(const std::vector<at::Tensor>& parameters, double max_norm,
                                        double norm_type, detail::CallSite site) {
  const detail::AtCallSite here(site);
  const detail::Span span(detail::Phase::Optimizer, "clip_grad_norm_");
  require_limit("clip_grad_norm_()", max_norm);
  if (!(norm_type > 0)) fail("clip_grad_norm_() needs a positive norm_type, not {}", norm_type);
  announce_clipping(*runtime().step, detail::TrainingCall::Kind::ClipNorm, parameters,
                    {max_norm, norm_type});
  const auto plain = detail::suspend_autocast(device().type());
  const bool closes = runtime().step->window().closes();
  runtime().follow_changes(detail::Arrival::AfterForward);
  if (closes) runtime().step->finish_gradients();
  const detail::GradientSet gradients(runtime().parallel->weights, parameters);
  if (!closes) return gradients.local_norm(norm_type) / runtime().step->scaling().factor();
  auto norm = gradients.norm(norm_type);
  gradients.clip_to_norm(norm, max_norm);
  return norm;
}

void Accelerator::clip_grad_value_(const std::vector<at::Tensor>& parameters, double clip_value,
                                   detail::CallSite site) {
  const detail::AtCallSite here(site);
  const detail::Span span(detail::Phase::Optimizer, "clip_grad_value_");
  require_limit("clip_grad_value_()", clip_value);
  announce_clipping(*runtime().step, detail::TrainingCall::Kind::ClipValue, parameters,
                    {clip_value});
  if (!runtime().step->window().closes()) return;
  runtime().follow_changes(detail::Arrival::AfterForward);
  runtime().step->finish_gradients();
  detail::GradientSet(runtime().parallel->weights, parameters).clip_to_value(clip_value);
}

Scope Accelerator::autocast(AutocastOptions options) const {
  const auto dtype = detail::dtype_of(mixed_precision());
  auto state = detail::AutocastState::current(device().type());
  if (!options.enabled) {
    state.enabled = false;
    state.forbidden = true;
  } else if (dtype) {
    // It may span updates, so it does not cache.
    state = {.device = state.device, .enabled = true, .dtype = *dtype};
  }
  return Scope(
      [scope = std::make_shared<detail::AutocastScope>(state)]() mutable { scope.reset(); });
}

const GradScaler& Accelerator::scaler() const { return runtime().step->scaling().scaler(); }

bool Accelerator::optimizer_step_was_skipped() const {
  return std::ranges::any_of(runtime().step->updates().entries(),
                             [](const auto& entry) { return entry.second.last_was_skipped(); });
}

void Accelerator::register_comm_hook(CommHook hook, detail::CallSite site) {
  const detail::AtCallSite here(site);
  runtime().job.world->require_same(
      fmt::format("register_comm_hook(), {}", hook ? "with a hook" : "empty"));
  if (hook) require_unsharded("register_comm_hook()", runtime().settings);
  runtime().parallel->data.reducer().set_hook(std::move(hook));
}

void Accelerator::local_sgd(int64_t local_sgd_steps, const std::function<void()>& loop,
                            detail::CallSite site) {
  const detail::AtCallSite here(site);
  detail::TrainingStep& step = *runtime().step;
  runtime().job.world->require_same(fmt::format("local_sgd(), every {} steps", local_sgd_steps));
  if (local_sgd_steps < 1) fail("local_sgd() needs 1 step or more, not {}", local_sgd_steps);
  if (step.local_steps() > 0 || step.is_joining())
    fail("local_sgd() was called inside local_sgd() or join_uneven_inputs()");
  require_unsharded("local_sgd()", step.settings());
  require_no_model_parallelism(step.job(), "local_sgd()");
  if (num_processes() == 1) return loop();
  runtime().optimizers.for_each([](detail::ManagedOptimizer& optimizer) { optimizer.release(); });
  {
    step.set_local_steps(local_sgd_steps);
    const auto leave = c10::make_scope_exit([&] { step.set_local_steps(0); });
    loop();
  }
  step.average_models(runtime().parallel->weights.all());
  runtime().parallel->data.distrust_gradients();
  runtime().optimizers.for_each([](auto& optimizer) { optimizer.copy_state_from_first_rank(); });
}

int64_t Accelerator::find_executable_batch_size(const std::function<void(int64_t)>& train,
                                                int64_t starting_batch_size,
                                                detail::CallSite site) {
  const detail::AtCallSite here(site);
  return detail::search_batch_size(*runtime().step, train, starting_batch_size);
}

void Accelerator::skip_batches(const detail::LoaderHandle& loader, int64_t batches) {
  loader_of(loader)->skip_first_batches(batches);
}

torch::OrderedDict<std::string, at::Tensor> Accelerator::copy_tensors(
    const detail::ModelTensors& tensors) const {
  return detail::copy_state(*runtime().parallel, tensors);
}

void Accelerator::summon(const detail::ModelTensors& tensors, const std::function<void()>& work,
                         SummonOptions options) const {
  detail::summon_model(*runtime().parallel, tensors, work, options.with_grads);
}

}  // namespace accel
