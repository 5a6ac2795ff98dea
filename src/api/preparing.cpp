// The part of the facade that takes in the program's objects.
#include <accel/preparing.hpp>

#include "api/deepspeed_file.hpp"
#include "api/runtime.hpp"
#include "data/loader.hpp"

namespace accel::detail {

// Another thread's forward, or one without gradients, may run on this rank alone.
void follow_changes_before_training() {
  const Runtime* runtime = live_runtime();
  if (runtime != nullptr && at::GradMode::is_enabled() &&
      runtime->thread == std::this_thread::get_id())
    runtime->follow_changes(Arrival::BeforeForward);
}

std::shared_ptr<ManagedModel> Preparing::register_model(const ModelTensors& tensors) {
  Models& models = runtime().parallel->models;
  models.follow_changes(Arrival::BeforeForward);
  for (const ModuleName& module : tensors.modules) {
    if (module.type.find("BatchNorm") != std::string::npos) runtime().passes->has_batch_norm = true;
  }
  auto model = models.prepare(tensors);
  runtime().optimizers.for_each([](ManagedOptimizer& optimizer) { optimizer.hold_models(); });
  runtime().skip_setup();
  return model;
}

std::shared_ptr<const ForwardMode> Preparing::forward_mode(const ManagedModel& model) const {
  return std::make_shared<ForwardMode>(runtime().forward_mode(model));
}

void Preparing::prepare_loader(const LoaderHandle& loader) {
  const Job& job = runtime().job;
  std::vector<int> data_rank_of(job.world->size());
  for (int rank = 0; rank < job.world->size(); ++rank)
    data_rank_of[rank] = mesh_of(job.state.mesh, rank).data_rank();
  loader_of(loader)->prepare({.world = job.world,
                              .model_ranks = job.groups.model,
                              .data_rank_of = std::move(data_rank_of),
                              .data_ranks = job.state.mesh.data_size(),
                              .upload = Upload(device()),
                              .passes = runtime().passes,
                              .joined_batches = runtime().settings.joined_batches},
                             runtime().step->closed_windows());
  runtime().enrol(runtime().loaders, loader_of(loader).get(), [&] { return loader_of(loader); });
}

PreparedOptimizer Preparing::prepare_object(torch::optim::Optimizer& optimizer) {
  runtime().follow_changes(Arrival::BeforeForward);
  auto managed = runtime().enrol(runtime().optimizers, &optimizer, [&] {
    auto made = std::make_shared<ManagedOptimizer>(optimizer, *runtime().parallel, runtime().step);
    follow_deepspeed_file(runtime(), *made);
    return made;
  });
  runtime().checkpointer->expect_saves(runtime().training_state());
  return PreparedOptimizer(std::move(managed));
}

PreparedScheduler Preparing::prepare_object(torch::optim::LRScheduler& scheduler) {
  return {scheduler, runtime().manage_scheduler(&scheduler)};
}

PreparedPlateauScheduler Preparing::prepare_object(
    torch::optim::ReduceLROnPlateauScheduler& scheduler) {
  return {scheduler, runtime().manage_scheduler(&scheduler)};
}

PreparedOptimizer Preparing::prepare_object(const PreparedOptimizer& optimizer) {
  return prepare_object(optimizer.optimizer_->optimizer());
}

PreparedScheduler Preparing::prepare_object(const PreparedScheduler& scheduler) {
  return prepare_object(*scheduler.scheduler_);
}

PreparedPlateauScheduler Preparing::prepare_object(const PreparedPlateauScheduler& scheduler) {
  return prepare_object(*scheduler.scheduler_);
}

}  // namespace accel::detail
