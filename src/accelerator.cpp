#include <accel/accelerator.hpp>

#include <unordered_map>

#include "data/loader.hpp"
#include "runtime.hpp"
#include "torch_internals/tensors.hpp"
#include "training/clipping.hpp"

namespace accel {
namespace {

using detail::fail;

Accelerator* current = nullptr;

std::unique_ptr<detail::Runtime> start(const Options& options, std::optional<int> communicator) {
  if (current != nullptr) {
    fail("an Accelerator already exists. Use Accelerator::instance(), or destroy it first.");
  }
  const auto environment = detail::read_environment();
  auto runtime = std::make_unique<detail::Runtime>();
  runtime->settings = detail::resolve_settings(options, environment);
  if (const auto seed = runtime->settings.seed) set_seed(*seed);
  runtime->job = detail::join_job(runtime->settings, environment, communicator);
  runtime->step = std::make_shared<detail::TrainingStep>(
      runtime->job.world, runtime->job.state.device, runtime->settings);
  return runtime;
}

// A scope may outlive the Accelerator.
std::function<void()> leave_by(const std::shared_ptr<detail::TrainingStep>& step,
                               void (detail::TrainingStep::*leave)()) {
  return [step = std::weak_ptr(step), leave] {
    if (const auto alive = step.lock()) std::invoke(leave, *alive);
  };
}

void require_limit(std::string_view call, double limit) {
  if (!(limit >= 0)) fail("{} was given the limit {}, but needs 0 or more", call, limit);
}

}  // namespace

Accelerator::Accelerator(const Options& options) : Processes(start(options, std::nullopt)) {
  current = this;
}

Accelerator::Accelerator(detail::LentCommunicator communicator, const Options& options)
    : Processes(start(options, communicator.handle)) {
  current = this;
}

Accelerator::~Accelerator() {
  runtime().optimizers.for_each([](detail::ManagedOptimizer& optimizer) { optimizer.release(); });
  current = nullptr;
}

Accelerator& Accelerator::instance() {
  if (current == nullptr) fail("there is no Accelerator. Construct one first.");
  return *current;
}

void set_seed(uint64_t seed, SeedOptions options) {
  if (options.device_specific) seed += Accelerator::instance().state().mesh.data_rank();
  torch::manual_seed(seed);
  if (options.deterministic) at::globalContext().setDeterministicAlgorithms(true, false);
}

std::shared_ptr<detail::Replica> Accelerator::register_model(detail::ModelTensors tensors) {
  return runtime().models.find_or(tensors.identity, [&] {
    return runtime().step->engine().replicate("prepare(model)", tensors.parameters,
                                              std::move(tensors.buffers));
  });
}

void Accelerator::prepare_loader(const detail::LoaderHandle& loader) {
  loader_of(loader)->prepare(
      {.ranks = runtime().job.world, .device = device(), .passes = runtime().passes});
}

PreparedOptimizer Accelerator::prepare_object(torch::optim::Optimizer& optimizer) {
  return PreparedOptimizer(runtime().optimizers.find_or(&optimizer, [&] {
    return std::make_shared<detail::ManagedOptimizer>(optimizer, runtime().step);
  }));
}

PreparedScheduler Accelerator::prepare_object(torch::optim::LRScheduler& scheduler) {
  return {scheduler, runtime().manage_scheduler(&scheduler)};
}

PreparedPlateauScheduler Accelerator::prepare_object(
    torch::optim::ReduceLROnPlateauScheduler& scheduler) {
  return {scheduler, runtime().manage_scheduler(&scheduler)};
}

PreparedOptimizer Accelerator::prepare_object(const PreparedOptimizer& optimizer) {
  return prepare_object(optimizer.optimizer_->optimizer());
}

PreparedScheduler Accelerator::prepare_object(const PreparedScheduler& scheduler) {
  return prepare_object(*scheduler.scheduler_);
}

PreparedPlateauScheduler Accelerator::prepare_object(const PreparedPlateauScheduler& scheduler) {
  return prepare_object(*scheduler.scheduler_);
}

Scope Accelerator::accumulate() {
  runtime().step->enter_micro_batch(end_of_dataloader());
  return Scope(leave_by(runtime().step, &detail::TrainingStep::leave_micro_batch));
}

Scope Accelerator::no_sync() {
  runtime().step->enter_no_sync();
  return Scope(leave_by(runtime().step, &detail::TrainingStep::leave_no_sync));
}

bool Accelerator::sync_gradients() const { return runtime().step->window().closes(); }

int64_t Accelerator::gradient_accumulation_steps() const {
  return runtime().settings.gradient_accumulation_steps;
}

bool Accelerator::end_of_dataloader() const {
  const auto pass = runtime().passes->innermost();
  return pass && pass->at_last_batch();
}

void Accelerator::backward(const at::Tensor& loss, const BackwardOptions& options) {
  if (const auto pass = runtime().passes->innermost()) pass->require_even("backward()");
  runtime().step->backward(loss, options.weight, options.retain_graph);
}

void Accelerator::backward(const at::Tensor& loss, double weight) {
  backward(loss, {.weight = weight});
}

at::Tensor Accelerator::clip_grad_norm_(const std::vector<at::Tensor>& parameters, double max_norm,
                                        double norm_type) {
  require_limit("clip_grad_norm_()", max_norm);
  if (!(norm_type > 0)) fail("clip_grad_norm_() needs a positive norm_type, not {}", norm_type);
  if (sync_gradients()) runtime().step->finish_gradients();
  const auto gradients = detail::gradients_of(parameters);
  auto norm = detail::total_norm(gradients, norm_type);
  if (sync_gradients()) detail::clip_to_norm(gradients, norm, max_norm);
  return norm;
}

void Accelerator::clip_grad_value_(const std::vector<at::Tensor>& parameters, double clip_value) {
  require_limit("clip_grad_value_()", clip_value);
  if (!sync_gradients()) return;
  runtime().step->finish_gradients();
  detail::clip_to_value(detail::gradients_of(parameters), clip_value);
}

void Accelerator::skip_batches(const detail::LoaderHandle& loader, int64_t batches) {
  loader_of(loader)->skip_first_batches(batches);
}

torch::OrderedDict<std::string, at::Tensor> Accelerator::copy_tensors(
    const detail::ModelTensors& tensors) {
  torch::OrderedDict<std::string, at::Tensor> copies("Tensor");
  std::unordered_map<void*, at::Tensor> copied;  // Tied weights stay tied.
  for (const auto& list : {tensors.parameters, tensors.buffers()}) {
    for (const auto& [name, tensor] : list) {
      at::Tensor& copy = copied[detail::identity(tensor)];
      if (!copy.defined())
        copy = tensor.detach().to(at::kCPU, tensor.dtype(), false, /*copy=*/true);
      copies.insert(name, copy);
    }
  }
  return copies;
}

}  // namespace accel
