// The part of `Accelerator` that saves and loads.
#pragma once

#include <accel/checkpointing.hpp>
#include <accel/detail/stateful.hpp>
#include <accel/monitoring.hpp>

namespace accel::detail {

class Saving : public Monitoring {
 public:
  /// Collective. Saves all that is prepared or registered, and returns the folder, which by default
  /// is the next numbered one under `project_dir()`. The batch in hand counts as consumed. Throws
  /// on all ranks if one fails or gradients await their update, and earlier checkpoints then stay
  /// whole.
  std::filesystem::path save_state(const std::filesystem::path& output_dir = {},
                                   SaveStateOptions options = {},
                                   CallSite site = CallSite::current());
  /// Under `async_save`: returns when the last checkpoint is durable, or throws what went wrong.
  /// Every other call that saves or loads does this first.
  void wait_for_save();
  /// Collective. Loads a checkpoint of accel's or Accelerate's, by default the highest numbered
  /// one, from any number of ranks and any strategy. Damage or a mismatch throws before anything
  /// changes. Optimizers, their parameter groups, schedulers, loaders and registered objects that
  /// come after the load get their state then, and training throws while some is left over.
  void load_state(const std::filesystem::path& input_dir = {}, CallSite site = CallSite::current());
  /// Collective. Loads the newest whole checkpoint under `project_dir()`. Returns false if there is
  /// none at all, and throws if there are only damaged ones.
  bool resume(CallSite site = CallSite::current());
  [[nodiscard]] const std::filesystem::path& project_dir() const;

  /// Adds variables to checkpoints: numbers, strings, tensors, engines of <random>, standard
  /// containers of those, modules, and objects with `state_dict()` and `load_state_dict()` or
  /// LibTorch's `save()` and `load()`. They are matched by their order, and must be alive at every
  /// later save and load. If ranks' values differ, another number of ranks cannot load them.
  template <typename... Objects>
  void register_for_checkpointing(Objects&... objects) {
    (register_object(make_stateful(objects)), ...);
  }
  /// The same for a variable whose value differs between ranks. When another number of ranks loads
  /// it, each calls `divide` with a `std::vector<T>` of the saved values, and takes the result.
  template <std::default_initializable T, std::invocable<std::vector<T>> Divide>
  void register_per_rank_state(T& object, Divide divide) {
    register_object(make_divisible(object, std::move(divide)));
  }
  /// While the scope lasts, every rank calls `hook` before the state is taken. Files that it writes
  /// to its folder become part of the checkpoint.
  Scope register_save_state_pre_hook(StateHook hook);
  /// Likewise after a checkpoint has been verified, and before the state changes.
  Scope register_load_state_pre_hook(StateHook hook);

  /// Collective. Writes a model's weights as Hugging Face's libraries read them, in place of an
  /// earlier export to that folder.
  template <typename Model>
  void save_model(const Model& model, const std::filesystem::path& save_directory,
                  const SaveModelOptions& options = {}, CallSite site = CallSite::current()) {
    const AtCallSite here(site);
    save_weights(tensors_of_any(model), save_directory, options);
  }

 protected:
  using Monitoring::Monitoring;
  ~Saving() = default;

  /// Gives what was just prepared or registered the state that the last load had left over.
  void continue_loading();

 private:
  void register_object(Stateful object);
  void save_weights(const ModelTensors& model, const std::filesystem::path& folder,
                    const SaveModelOptions& options);
};

}  // namespace accel::detail
