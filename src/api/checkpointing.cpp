// The part of the facade that saves and loads.
#include <accel/accelerator.hpp>

#include <c10/util/ScopeExit.h>

#include "api/runtime.hpp"
#include "checkpoint/model_files.hpp"
#include "torch_internals/profiler.hpp"

namespace accel {
namespace {

// Returns what removes it. That may outlive the Accelerator.
std::function<void()> add_hook(const std::shared_ptr<detail::StateHooks>& hooks, StateHook hook) {
  if (!hook) detail::fail("a pre-hook must not be empty");
  return [hooks, place = hooks->insert(hooks->end(), std::move(hook))] { hooks->erase(place); };
}

// Before the first step, a load is no part of the summary.
auto as_setup(detail::Runtime* runtime) {
  return c10::make_scope_exit([runtime] {
    if (runtime != nullptr) runtime->skip_setup();
  });
}

}  // namespace

detail::TrainingState detail::Runtime::training_state() const {
  TrainingState state{
      .job = &job,
      .parallel = parallel.get(),
      .step = step.get(),
      .optimizers = optimizers.all(),
      .schedulers = schedulers.all(),
      .loaders = loaders.all(),
      .objects = objects,
      .run = [this] { return trackers->position(); },
      .move_run = [this](const RunPosition& position) { trackers->move_to(position); }};
  for (const auto& model : parallel->models.all()) state.models.push_back(model->tensors);
  return state;
}

std::filesystem::path detail::Saving::save_state(const std::filesystem::path& output_dir,
                                                 SaveStateOptions options, detail::CallSite site) {
  const detail::AtCallSite here(site);
  const detail::Span span(detail::Phase::Checkpoints, "save_state");
  runtime().step->announce({.kind = TrainingCall::Kind::SaveState,
                            .flag = options.safe_serialization,
                            .folder = output_dir.string()});
  runtime().follow_changes(Arrival::BeforeForward);
  runtime().step->check_before_save("save_state()");
  return runtime().checkpointer->save(runtime().training_state(), output_dir, options);
}

void detail::Saving::wait_for_save() {
  const detail::Span span(detail::Phase::Checkpoints, "wait_for_save");
  runtime().checkpointer->wait();
}

void detail::Saving::load_state(const std::filesystem::path& input_dir, detail::CallSite site) {
  const detail::AtCallSite here(site);
  const auto setup = as_setup(&runtime());
  const detail::Span span(detail::Phase::Checkpoints, "load_state");
  runtime().follow_changes(Arrival::BeforeForward);
  runtime().checkpointer->load(runtime().training_state(), input_dir);
}

bool detail::Saving::resume(detail::CallSite site) {
  const detail::AtCallSite here(site);
  const auto setup = as_setup(&runtime());
  const detail::Span span(detail::Phase::Checkpoints, "resume");
  runtime().follow_changes(Arrival::BeforeForward);
  return runtime().checkpointer->resume(runtime().training_state());
}

const std::filesystem::path& detail::Saving::project_dir() const {
  return runtime().checkpointer->project();
}

Scope detail::Saving::register_save_state_pre_hook(StateHook hook) {
  return Scope(add_hook(runtime().checkpointer->save_hooks, std::move(hook)));
}

Scope detail::Saving::register_load_state_pre_hook(StateHook hook) {
  return Scope(add_hook(runtime().checkpointer->load_hooks, std::move(hook)));
}

void detail::Saving::register_object(detail::Stateful object) {
  runtime().objects.push_back(std::move(object));
  continue_loading();
}

void detail::Saving::continue_loading() {
  if (!runtime().checkpointer->is_loading()) return;
  const auto setup = as_setup(&runtime());
  runtime().checkpointer->continue_loading(runtime().training_state());
}

void detail::Saving::save_weights(const detail::ModelTensors& model,
                                  const std::filesystem::path& folder,
                                  const SaveModelOptions& options) {
  const detail::Span span(detail::Phase::Checkpoints, "save_model");
  wait_for_save();
  runtime().step->check_before_save("save_model()");
  detail::save_model_files(*runtime().parallel, model, folder, options, runtime().settings);
}

IncompatibleKeys detail::load_weights(const ModelTensors& model,
                                      const std::filesystem::path& checkpoint,
                                      const LoadModelOptions& options) {
  Runtime* runtime = live_runtime();
  const auto setup = as_setup(runtime);
  const Span span(Phase::Checkpoints, "load_checkpoint_in_model");
  if (runtime == nullptr) return load_model_files(nullptr, model, checkpoint, options);
  runtime->checkpointer->wait();
  const WeightStore& store = runtime->parallel->weights;
  const bool is_prepared = std::ranges::any_of(
      model.parameters, [&](const auto& entry) { return store.find(entry.second) != nullptr; });
  return load_model_files(is_prepared ? &store : nullptr, model, checkpoint, options);
}

}  // namespace accel
