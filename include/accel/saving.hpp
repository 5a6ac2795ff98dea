// The part of `Accelerator` that saves and loads.
#pragma once

#include <accel/checkpointing.hpp>
#include <accel/detail/stateful.hpp>
#include <accel/monitoring.hpp>

namespace accel::detail {

class Saving : public Monitoring {
 public:
  /// Collective. Saves everything that is prepared or registered, and returns the checkpoint's
  /// folder: by default the next numbered one under `project_dir()`. A loader's current batch
  /// counts as consumed. Throws on all ranks if any rank fails, or if gradients are waiting for an
  /// optimizer step. Earlier checkpoints then stay intact.
  std::filesystem::path save_state(const std::filesystem::path& output_dir = {},
                                   SaveStateOptions options = {},
                                   CallSite site = CallSite::current());
  /// With `async_save`, blocks until the last checkpoint is safely on disk, or throws the error of
  /// that save. Every other call that saves or loads does this first.
  void wait_for_save();
  /// Collective. Loads a checkpoint that accel or Accelerate saved, on any number of ranks and with
  /// any strategy. The default is the one with the highest number. If it is damaged or does not
  /// match, the call throws before anything changes.
  ///
  /// Optimizers, parameter groups, schedulers, loaders and registered objects may be added after
  /// the load, and get their state then. Training throws while saved state other than a loader's is
  /// unclaimed.
  void load_state(const std::filesystem::path& input_dir = {}, CallSite site = CallSite::current());
  /// Collective. Loads the newest intact checkpoint under `project_dir()`. Returns false if there
  /// is no checkpoint, and throws if all of them are damaged.
  bool resume(CallSite site = CallSite::current());
  [[nodiscard]] const std::filesystem::path& project_dir() const;

  /// Adds variables to checkpoints: numbers, strings, tensors, engines of <random>, standard
  /// containers of those, modules, and objects with `state_dict()` and `load_state_dict()` or
  /// LibTorch's `save()` and `load()`. They are matched by the order of registration, and must be
  /// alive at every later save and load. A variable whose value differs between ranks loads only on
  /// the same number of ranks, unless you use `register_per_rank_state`.
  template <typename... Objects>
  void register_for_checkpointing(Objects&... objects) {
    (register_object(make_stateful(objects)), ...);
  }
  /// Adds a variable whose value differs between ranks to checkpoints. When a job with another
  /// number of ranks loads it, each rank sets it to `divide(saved)`, where `saved` is a
  /// `std::vector<T>` with the value of every rank that saved.
  template <std::default_initializable T, std::invocable<std::vector<T>> Divide>
  void register_per_rank_state(T& object, Divide divide) {
    register_object(make_divisible(object, std::move(divide)));
  }
  /// While the scope lasts, every rank calls `hook` in each save, before any state is read. Files
  /// that the hook writes to the given folder become part of the checkpoint.
  Scope register_save_state_pre_hook(StateHook hook);
  /// While the scope lasts, every rank calls `hook` in each load, after the checkpoint has been
  /// verified and before any state changes.
  Scope register_load_state_pre_hook(StateHook hook);

  /// Collective. Writes a model's weights in the format that Hugging Face's libraries read. It
  /// replaces an earlier export in that folder. An adapter is merged into what it writes.
  template <typename Model>
  void save_model(const Model& model, const std::filesystem::path& save_directory,
                  const SaveModelOptions& options = {}, CallSite site = CallSite::current()) {
    const AtCallSite here(site);
    save_weights(tensors_of_any(model), save_directory, options);
  }
  /// Collective. Writes a model's adapter in the format that PEFT and `load_adapter` read. It
  /// replaces an earlier adapter in that folder.
  template <typename Model>
  void save_adapter(const Model& model, const std::filesystem::path& save_directory,
                    CallSite site = CallSite::current()) {
    const AtCallSite here(site);
    save_adapter_of(tensors_of_any(model), save_directory);
  }

 protected:
  using Monitoring::Monitoring;
  ~Saving() = default;

  /// Gives newly prepared or registered objects their state from the last load, if it is unclaimed.
  void continue_loading();

 private:
  void register_object(Stateful object);
  void save_adapter_of(const ModelTensors& model, const std::filesystem::path& folder);
  void save_weights(const ModelTensors& model, const std::filesystem::path& folder,
                    const SaveModelOptions& options);
};

}  // namespace accel::detail
