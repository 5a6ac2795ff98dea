#pragma once

#include <accel/capabilities.hpp>
#include <accel/checkpointing.hpp>
#include <accel/comm_hook.hpp>
#include <accel/data_loader.hpp>
#include <accel/error.hpp>
#include <accel/memory.hpp>
#include <accel/monitoring.hpp>
#include <accel/options.hpp>
#include <accel/pipeline.hpp>
#include <accel/precision.hpp>
#include <accel/prepared.hpp>
#include <accel/preparing.hpp>
#include <accel/processes.hpp>
#include <accel/progress.hpp>
#include <accel/recompute.hpp>
#include <accel/samplers.hpp>
#include <accel/saving.hpp>
#include <accel/schedules.hpp>
#include <accel/scope.hpp>
#include <accel/sharding.hpp>
#include <accel/sparse_adam.hpp>
#include <accel/state.hpp>
#include <accel/sync_batch_norm.hpp>
#include <accel/tensor_parallel.hpp>

#include <torch/torch.h>

#include <functional>
#include <optional>

namespace accel {

namespace detail {
struct LentCommunicator {
  explicit LentCommunicator(int fortran_handle) : handle(fortran_handle) {}
  int handle;
};

inline std::vector<at::Tensor> as_vector(const torch::jit::parameter_list& list) {
  std::vector<at::Tensor> weights;
  for (const at::Tensor& weight : list) weights.push_back(weight);
  return weights;
}
}  // namespace detail

struct BackwardOptions {
  /// As in `backward(loss, weight)`.
  std::optional<double> weight{};
  /// Keeps the graph for another backward.
  bool retain_graph = false;
};

/// Runs one training loop on any number of ranks. One thread at a time may use it and its handles.
/// Its other calls are in `preparing.hpp`, `processes.hpp`, `saving.hpp` and `monitoring.hpp`.
class Accelerator : public detail::Preparing {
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

  /// Opens a micro-batch; without it, a micro-batch ends when the optimizers have stepped. Every
  /// `gradient_accumulation_steps`-th one, and the one for a loader's last batch, closes the
  /// window. One window over all ranks equals one batch in one process.
  Scope accumulate(detail::CallSite site = detail::CallSite::current());
  /// Whether the current or last micro-batch closes its window, and so makes an update.
  [[nodiscard]] bool sync_gradients() const;
  [[nodiscard]] int64_t gradient_accumulation_steps() const;
  /// Whether the innermost loop over a prepared loader is at its last batch.
  [[nodiscard]] bool end_of_dataloader() const;

  /// Collective. Inside, all ranks draw the same random numbers, also in a loader's loop or a
  /// model's call.
  Scope shared_random(detail::CallSite site = detail::CallSite::current());

  /// Inside, `backward` only adds to this rank's gradients. The next `backward` outside, or else
  /// clipping or `step`, averages the sums.
  Scope no_sync();

  /// In place of `loss.backward()`. Collective when it closes a window, and always if gradients are
  /// sharded. The gradient is then the average over the window's micro-batches and ranks, each
  /// weighted by the samples of its batch from a prepared loader, or for
  /// the result of `cross_entropy` or `nll_loss`, over all their counted targets. Calls within one
  /// micro-batch add up. If it throws, the window's gradients are dropped.
  void backward(const at::Tensor& loss, const BackwardOptions& options = {},
                detail::CallSite site = detail::CallSite::current());
  /// For a loss that is a mean over `weight` items, such as tokens: the result is the mean over all
  /// items of the window on all ranks. With weight 0 the loss is not used, and may be NaN.
  template <std::convertible_to<double> Number>
  void backward(const at::Tensor& loss, Number weight,
                detail::CallSite site = detail::CallSite::current()) {
    backward(loss, {.weight = static_cast<double>(weight)}, site);
  }
  /// In place of `output.backward(gradient)`, for a loss that is computed outside LibTorch.
  template <std::same_as<at::Tensor> Gradient>
  void backward(const at::Tensor& output, const Gradient& gradient,
                detail::CallSite site = detail::CallSite::current()) {
    backward_from(output, gradient, site);
  }

  /// Collective. In place of forward, the loss and `backward`, for any `pp_size`. It divides the
  /// rows of `batch.data`, a tensor or a vector of them, and of `batch.target` into micro-batches,
  /// and returns the batch's mean loss on all stages. `loss_fn(output, target)` gives a
  /// micro-batch's. Under `NoGradGuard` it only evaluates.
  template <typename Model, typename Batch>
  at::Tensor pipeline_step(const PreparedModel<Model>& model, const Batch& batch,
                           detail::LossFunction loss_fn, PipelineStepOptions options = {},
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
  /// norm of this rank's part of the micro-batch's gradient.
  at::Tensor clip_grad_norm_(const std::vector<at::Tensor>& parameters, double max_norm,
                             double norm_type = 2,
                             detail::CallSite site = detail::CallSite::current());
  /// The same for the `parameters()` of a TorchScript module.
  template <std::same_as<torch::jit::parameter_list> List>
  at::Tensor clip_grad_norm_(const List& parameters, double max_norm, double norm_type = 2,
                             detail::CallSite site = detail::CallSite::current()) {
    return clip_grad_norm_(detail::as_vector(parameters), max_norm, norm_type, site);
  }
  /// Clamps each element to ±`clip_value`. All ranks must call it; it waits for the window to
  /// close.
  void clip_grad_value_(const std::vector<at::Tensor>& parameters, double clip_value,
                        detail::CallSite site = detail::CallSite::current());
  template <std::same_as<torch::jit::parameter_list> List>
  void clip_grad_value_(const List& parameters, double clip_value,
                        detail::CallSite site = detail::CallSite::current()) {
    clip_grad_value_(detail::as_vector(parameters), clip_value, site);
  }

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
  /// that there are. From then on the others may save, but make no further kind of collective call.
  void join_uneven_inputs(const std::function<void()>& loop,
                          detail::CallSite site = detail::CallSite::current());

  /// Collective. Whether any rank has had SIGTERM or SIGUSR1, which from the first call on no
  /// longer end the process. It is false from a window's first `backward` until its update, so
  /// where it is true, `save_state` works. A loader's loop that is then left keeps its place.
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

 private:
  void backward_from(const at::Tensor& output, const at::Tensor& gradient, detail::CallSite site);
  void summon(const detail::ModelTensors& tensors, const std::function<void()>& work,
              SummonOptions options) const;
  at::Tensor run_pipeline(const detail::Replica& model, const detail::PipelineCall& call);
  static void skip_batches(const detail::LoaderHandle& loader, int64_t batches);
  [[nodiscard]] torch::OrderedDict<std::string, at::Tensor> copy_tensors(
      const detail::ModelTensors& tensors) const;
};

}  // namespace accel
