#pragma once

#include <accel/capabilities.hpp>
#include <accel/checkpointing.hpp>
#include <accel/comm_hook.hpp>
#include <accel/data_loader.hpp>
#include <accel/detail/stateful.hpp>
#include <accel/error.hpp>
#include <accel/memory.hpp>
#include <accel/monitoring.hpp>
#include <accel/options.hpp>
#include <accel/pipeline.hpp>
#include <accel/precision.hpp>
#include <accel/prepared.hpp>
#include <accel/processes.hpp>
#include <accel/progress.hpp>
#include <accel/recompute.hpp>
#include <accel/schedules.hpp>
#include <accel/scope.hpp>
#include <accel/sharding.hpp>
#include <accel/state.hpp>
#include <accel/sync_batch_norm.hpp>
#include <accel/tensor_parallel.hpp>

#include <torch/torch.h>

#include <functional>
#include <optional>
#include <tuple>

namespace accel {

namespace detail {
struct LentCommunicator {
  explicit LentCommunicator(int fortran_handle) : handle(fortran_handle) {}
  int handle;
};
}  // namespace detail

struct BackwardOptions {
  /// As in `backward(loss, weight)`.
  std::optional<double> weight{};
  /// Keeps the graph for another backward.
  bool retain_graph = false;
};

/// Runs one training loop on any number of ranks. The calls about processes and collectives are in
/// `processes.hpp`, and trackers and profiles in `monitoring.hpp`. One thread at a time may use it
/// and its handles.
class Accelerator : public detail::Monitoring {
 public:
  /// Collective. Connects to the other ranks, and throws if there should be some and it cannot, or
  /// if another `Accelerator` is alive.
  explicit Accelerator(const Options& options = {},
                       detail::CallSite site = detail::CallSite::current());
  /// See `borrow` in <accel/mpi.hpp>.
  explicit Accelerator(detail::LentCommunicator communicator, const Options& options = {},
                       detail::CallSite site = detail::CallSite::current());
  Accelerator(const Accelerator&) = delete;
  Accelerator& operator=(const Accelerator&) = delete;
  ~Accelerator();

  /// The one that is alive. Throws if none is.
  static Accelerator& instance();

  /// Collective. Takes modules (a holder, a `shared_ptr` or TorchScript), optimizers, schedulers
  /// and `DataLoader`s, and returns a handle for one argument or a tuple of handles for several.
  /// All ranks get rank 0's weights and buffers, on `device()`. Preparing an object or a handle
  /// again changes nothing.
  template <typename A>
  [[nodiscard]] auto prepare(A&& a, detail::CallSite site = detail::CallSite::current()) {
    return std::get<0>(prepare_all(site, std::forward<A>(a)));
  }
  template <typename A, typename B>
  [[nodiscard]] auto prepare(A&& a, B&& b, detail::CallSite site = detail::CallSite::current()) {
    return prepare_all(site, std::forward<A>(a), std::forward<B>(b));
  }
  template <typename A, typename B, typename C>
  [[nodiscard]] auto prepare(A&& a, B&& b, C&& c,
                             detail::CallSite site = detail::CallSite::current()) {
    return prepare_all(site, std::forward<A>(a), std::forward<B>(b), std::forward<C>(c));
  }
  template <typename A, typename B, typename C, typename D>
  [[nodiscard]] auto prepare(A&& a, B&& b, C&& c, D&& d,
                             detail::CallSite site = detail::CallSite::current()) {
    return prepare_all(site, std::forward<A>(a), std::forward<B>(b), std::forward<C>(c),
                       std::forward<D>(d));
  }
  /// No default argument can follow a pack, so this form's errors name only the call before it.
  template <typename... Objects>
    requires(sizeof...(Objects) > 4)
  [[nodiscard]] auto prepare(Objects&&... objects) {
    return prepare_all({}, std::forward<Objects>(objects)...);
  }

  /// Opens a micro-batch. Every `gradient_accumulation_steps`-th one, and the one for a loader's
  /// last batch, closes the window. One window over all ranks equals one batch in one process.
  Scope accumulate(detail::CallSite site = detail::CallSite::current());
  /// Whether the current or last micro-batch closes its window, and so makes an update.
  [[nodiscard]] bool sync_gradients() const;
  [[nodiscard]] int64_t gradient_accumulation_steps() const;
  /// Whether the innermost loop over a prepared loader is at its last batch.
  [[nodiscard]] bool end_of_dataloader() const;

  /// Inside, `backward` only adds to this rank's gradients. The next `backward` outside, or else
  /// clipping or `step`, averages the sums.
  Scope no_sync();

  /// In place of `loss.backward()`. Collective when it closes a window, and always if gradients are
  /// sharded. The gradient is then the average over the window's micro-batches and ranks. Calls
  /// within one micro-batch add up.
  void backward(const at::Tensor& loss, const BackwardOptions& options = {},
                detail::CallSite site = detail::CallSite::current());
  /// For a loss that is a mean over `weight` items, such as tokens: the result is the mean over all
  /// items of the window on all ranks. With weight 0 the loss is not used, and may be NaN.
  void backward(const at::Tensor& loss, double weight,
                detail::CallSite site = detail::CallSite::current());

  /// Collective. In place of forward, the loss and `backward`, for any `pp_size`. It divides the
  /// rows of `batch.data`, a tensor or a vector of them, and of `batch.target` into micro-batches,
  /// and returns the batch's mean loss on all stages. Under `NoGradGuard` it only evaluates.
  template <typename Model, typename Batch>
  at::Tensor pipeline_step(const PreparedModel<Model>& model, const Batch& batch,
                           LossFunction loss_fn, PipelineStepOptions options = {},
                           detail::CallSite site = detail::CallSite::current()) {
    const detail::AtCallSite here(site);
    const auto forward = [&](const detail::StageValue& data) -> at::Tensor {
      auto output = model(std::get<std::remove_cvref_t<decltype(batch.data)>>(data));
      if constexpr (std::same_as<Model, torch::jit::Module>) {
        return output.toTensor();
      } else {
        return output;
      }
    };
    return run_pipeline(*model.replica_, {batch.data, batch.target, forward, std::move(loss_fn),
                                          std::move(options)});
  }

  /// Scales the gradients down to a total norm of at most `max_norm`, and returns the norm that
  /// they had. All ranks must call it. Before the window closes it clips nothing, and returns the
  /// norm of what this rank has accumulated.
  at::Tensor clip_grad_norm_(const std::vector<at::Tensor>& parameters, double max_norm,
                             double norm_type = 2,
                             detail::CallSite site = detail::CallSite::current());
  /// Clamps each element to ±`clip_value`. All ranks must call it; it waits for the window to
  /// close.
  void clip_grad_value_(const std::vector<at::Tensor>& parameters, double clip_value,
                        detail::CallSite site = detail::CallSite::current());

  [[nodiscard]] PrecisionType mixed_precision() const { return state().mixed_precision; }
  /// Runs this thread's code outside prepared models in mixed precision too, if that is on.
  Scope autocast(AutocastOptions options = {}) const;
  /// Gradients are already unscaled when `backward` has closed a window.
  [[nodiscard]] const GradScaler& scaler() const;
  /// Whether some optimizer's last step was skipped because a gradient overflowed on some rank.
  [[nodiscard]] bool optimizer_step_was_skipped() const;

  /// Collective. Averages gradients through `hook` from now on, in place of the option `comm_hook`.
  /// An empty hook goes back to exact averages. One process calls no hook.
  void register_comm_hook(CommHook hook, detail::CallSite site = detail::CallSite::current());

  /// Collective. Runs `loop` with each rank training on its own gradients. An optimizer's weights
  /// are averaged after every `local_sgd_steps` updates, and all weights at the end, where all
  /// ranks also get rank 0's optimizer state. If `loop` throws, the ranks' weights stay apart.
  void local_sgd(int64_t local_sgd_steps, const std::function<void()>& loop,
                 detail::CallSite site = detail::CallSite::current());

  /// Collective. Runs `loop`, in which ranks may have different numbers of batches. One that has
  /// finished repeats the others' training calls without data, so each update averages the batches
  /// that there are. From then on the others must make no further kind of collective call.
  void join_uneven_inputs(const std::function<void()>& loop,
                          detail::CallSite site = detail::CallSite::current());

  /// Collective. Whether any rank has had SIGTERM or SIGUSR1, which from the first call on no
  /// longer end the process. It is false from a window's first `backward` until its update, so
  /// where it is true, `save_state` works.
  [[nodiscard]] bool should_stop(detail::CallSite site = detail::CallSite::current());

  /// Collective. Calls `train` with ever smaller sizes, a tenth less each time, until no rank runs
  /// out of memory, and returns that size. All ranks leave an attempt at their next collective. An
  /// attempt may stop in the middle of an update, so `train` should build its model and optimizer.
  int64_t find_executable_batch_size(const std::function<void(int64_t)>& train,
                                     int64_t starting_batch_size = 128,
                                     detail::CallSite site = detail::CallSite::current());

  /// Copies of the parameters and buffers, on the CPU and in full precision. Collective if the
  /// model is sharded.
  template <typename Model>
  [[nodiscard]] torch::OrderedDict<std::string, at::Tensor> get_state_dict(
      const PreparedModel<Model>& model,
      detail::CallSite site = detail::CallSite::current()) const {
    const detail::AtCallSite here(site);
    return copy_tensors(detail::tensors_of_any(model));
  }

  /// Collective. Runs `work` with the model's weights whole and in full precision on every rank, to
  /// inspect, edit, save or generate with. What any rank changes reaches all, unless `work` throws.
  /// Throws if two ranks change a weight differently. Training inside is refused.
  template <typename Model>
  void summon_full_params(const PreparedModel<Model>& model, const std::function<void()>& work,
                          SummonOptions options = {},
                          detail::CallSite site = detail::CallSite::current()) const {
    const detail::AtCallSite here(site);
    summon(detail::tensors_of_any(model), work, options);
  }

  /// The module as it was passed to `prepare`.
  template <typename Model>
  [[nodiscard]] Model unwrap_model(const PreparedModel<Model>& model) const {
    return model.model_;
  }

  /// Makes the loader's next pass start after its first `num_batches` batches on each rank.
  template <typename Batch>  // NOLINTNEXTLINE(*-nodiscard): the result is the same loader.
  DataLoader<Batch> skip_first_batches(const DataLoader<Batch>& loader, int64_t num_batches) const {
    skip_batches(loader, num_batches);
    return loader;
  }

  /// Collective. Saves all that is prepared or registered, and returns the folder, which by default
  /// is the next numbered one under `project_dir()`. The batch in hand counts as consumed. Throws
  /// on all ranks if one fails or gradients await their update, and earlier checkpoints then stay
  /// whole.
  std::filesystem::path save_state(const std::filesystem::path& output_dir = {},
                                   SaveStateOptions options = {},
                                   detail::CallSite site = detail::CallSite::current());
  /// Under `async_save`: returns when the last checkpoint is durable, or throws what went wrong.
  /// Every other call that saves or loads does this first.
  void wait_for_save();
  /// Collective. Loads a checkpoint of accel's or Accelerate's, by default the highest numbered
  /// one, from any number of ranks and any strategy. Damage or a mismatch throws before anything
  /// changes.
  void load_state(const std::filesystem::path& input_dir = {},
                  detail::CallSite site = detail::CallSite::current());
  /// Collective. Loads the newest whole checkpoint under `project_dir()`. Returns false if there is
  /// none at all, and throws if there are only damaged ones.
  bool resume(detail::CallSite site = detail::CallSite::current());
  [[nodiscard]] const std::filesystem::path& project_dir() const;

  /// Adds variables to checkpoints: numbers, strings, tensors, modules, and objects with
  /// `state_dict()` and `load_state_dict()` or LibTorch's `save()` and `load()`. They are matched
  /// by their order, and must be alive at every later save and load.
  template <typename... Objects>
  void register_for_checkpointing(Objects&... objects) {
    (register_object(detail::make_stateful(objects)), ...);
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
                  const SaveModelOptions& options = {},
                  detail::CallSite site = detail::CallSite::current()) {
    const detail::AtCallSite here(site);
    save_weights(detail::tensors_of_any(model), save_directory, options);
  }

 private:
  template <typename... Objects>
  auto prepare_all(detail::CallSite site, Objects&&... objects) {
    const detail::AtCallSite here(site);
    // Models go first, so that an optimizer's weights are known by their names.
    [[maybe_unused]] const std::array<std::shared_ptr<detail::Replica>, sizeof...(Objects)> models{
        register_if_model(objects)...};
    return std::tuple{prepare_one(std::forward<Objects>(objects))...};
  }

  template <typename T>
  std::shared_ptr<detail::Replica> register_if_model(const T& object) {
    if constexpr (detail::ModuleHandle<T>) {
      if constexpr (!std::same_as<T, torch::jit::Module>) {
        if (!object) throw Error("accel: prepare() was given an empty module");
      }
      return register_model(detail::tensors_of_any(object));
    } else {
      return nullptr;
    }
  }

  template <typename Object>
  auto prepare_one(Object&& object) {
    using T = std::remove_cvref_t<Object>;
    if constexpr (detail::ModuleHandle<T>) {
      auto replica = register_if_model(object);
      return PreparedModel<T>(std::forward<Object>(object), std::move(replica), forward_mode());
    } else if constexpr (detail::is_instance<T, PreparedModel>) {
      return prepare_one(object.model_);
    } else if constexpr (detail::is_instance<T, DataLoader>) {
      prepare_loader(object);
      return T(std::forward<Object>(object));
    } else if constexpr (requires { this->prepare_object(std::forward<Object>(object)); }) {
      return prepare_object(std::forward<Object>(object));
    } else {
      static_assert(
          detail::never<T>,
          "prepare() takes a module holder, a shared_ptr to a module, a TorchScript "
          "module, an accel::DataLoader, or a reference to an optimizer or scheduler that "
          "outlives its handle. In place of torch::data::make_data_loader(dataset), pass "
          "accel::DataLoader(dataset, {...}).");
    }
  }

  std::shared_ptr<detail::Replica> register_model(const detail::ModelTensors& tensors);
  [[nodiscard]] std::shared_ptr<const detail::ForwardMode> forward_mode() const;
  void prepare_loader(const detail::LoaderHandle& loader);
  PreparedOptimizer prepare_object(torch::optim::Optimizer& optimizer);
  PreparedOptimizer prepare_object(const PreparedOptimizer& optimizer);
  PreparedScheduler prepare_object(torch::optim::LRScheduler& scheduler);
  PreparedScheduler prepare_object(const PreparedScheduler& scheduler);
  PreparedPlateauScheduler prepare_object(torch::optim::ReduceLROnPlateauScheduler& scheduler);
  PreparedPlateauScheduler prepare_object(const PreparedPlateauScheduler& scheduler);
  void summon(const detail::ModelTensors& tensors, const std::function<void()>& work,
              SummonOptions options) const;
  at::Tensor run_pipeline(const detail::Replica& model, const detail::PipelineCall& call);
  void register_object(detail::Stateful object);
  void save_weights(const detail::ModelTensors& model, const std::filesystem::path& folder,
                    const SaveModelOptions& options);
  static void skip_batches(const detail::LoaderHandle& loader, int64_t batches);
  [[nodiscard]] torch::OrderedDict<std::string, at::Tensor> copy_tensors(
      const detail::ModelTensors& tensors) const;
};

}  // namespace accel
