#pragma once

#include <accel/adapters.hpp>
#include <accel/capabilities.hpp>
#include <accel/checkpointing.hpp>
#include <accel/comm_hook.hpp>
#include <accel/data_loader.hpp>
#include <accel/error.hpp>
#include <accel/exported_model.hpp>
#include <accel/memory.hpp>
#include <accel/monitoring.hpp>
#include <accel/optimizers.hpp>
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
  /// How many items, such as tokens, the loss is a mean over. See `backward(loss, weight)`.
  std::optional<double> weight{};
  /// Keeps the graph for another backward.
  bool retain_graph = false;
};

/// Runs one training loop on any number of ranks. One thread at a time may use it and the handles
/// that `prepare` returns. Its other calls are in `preparing.hpp`, `processes.hpp`, `saving.hpp`
/// and `monitoring.hpp`.
///
/// All ranks must make a call marked *collective*, in the same order. Leave out the argument
/// `site`. A *window* is the micro-batches whose gradients accumulate into one optimizer update.
class Accelerator : public detail::Preparing {
 public:
  /// Collective. Connects to the job's other ranks, if it has any. Throws if that fails, or if
  /// another `Accelerator` is alive.
  explicit Accelerator(const Options& options = {},
                       detail::CallSite site = detail::CallSite::current());
  /// Collective. Trains on the ranks of your own MPI communicator. See `borrow` in <accel/mpi.hpp>.
  explicit Accelerator(detail::LentCommunicator communicator, const Options& options = {},
                       detail::CallSite site = detail::CallSite::current());
  Accelerator(const Accelerator&) = delete;
  Accelerator& operator=(const Accelerator&) = delete;
  ~Accelerator();

  /// Returns the process's `Accelerator`. Throws if none is alive.
  static Accelerator& instance();

  /// Marks one micro-batch, which lasts as long as the scope. Without this call, a micro-batch ends
  /// when the optimizers have stepped. Every `gradient_accumulation_steps`-th micro-batch closes
  /// the window, and so does a loader's last batch. One window over all ranks equals one batch in
  /// one process.
  Scope accumulate(detail::CallSite site = detail::CallSite::current());
  /// Whether the current micro-batch, or else the last one, closes its window and makes an update.
  [[nodiscard]] bool sync_gradients() const;
  [[nodiscard]] int64_t gradient_accumulation_steps() const;
  /// Whether the innermost loop over a prepared loader is at its last batch.
  [[nodiscard]] bool end_of_dataloader() const;

  /// Collective. While the scope lasts, all ranks draw the same random numbers, even in a loader's
  /// loop or a model's forward, where they otherwise differ.
  Scope shared_random(detail::CallSite site = detail::CallSite::current());

  /// While the scope lasts, `backward` only adds to this rank's gradients. The sums are averaged
  /// over the ranks by the next `backward` outside the scope, or else by clipping or `step`.
  Scope no_sync();

  /// Replaces `loss.backward()`. Collective when it closes a window, and always if gradients are
  /// sharded. Calls within one micro-batch add up. If it throws, the window's gradients are
  /// dropped.
  ///
  /// When the window closes, `grad()` is the mean over its micro-batches and ranks. Each loss is
  /// weighted by the number of samples in its batch from a prepared loader. The direct result of
  /// `cross_entropy` or `nll_loss` is weighted by the number of targets that it counted.
  void backward(const at::Tensor& loss, const BackwardOptions& options = {},
                detail::CallSite site = detail::CallSite::current());
  /// `backward` for a loss that is a mean over `weight` items, such as tokens. The gradient is that
  /// of the mean over all items of the window, on all ranks. A loss of weight 0 is ignored, and may
  /// be NaN.
  template <std::convertible_to<double> Number>
  void backward(const at::Tensor& loss, Number weight,
                detail::CallSite site = detail::CallSite::current()) {
    backward(loss, {.weight = static_cast<double>(weight)}, site);
  }
  /// Replaces `output.backward(gradient)`, for a loss that is computed outside LibTorch.
  template <std::same_as<at::Tensor> Gradient>
  void backward(const at::Tensor& output, const Gradient& gradient,
                detail::CallSite site = detail::CallSite::current()) {
    backward_from(output, gradient, site);
  }

  /// Collective. Takes the place of `backward`, and of `step` and `zero_grad` for each prepared
  /// `Lomo` and `AdaLomo`. Where it can, it updates each weight as soon as its gradient is ready,
  /// and frees that. `learning_rate` replaces the optimizers' own.
  void lomo_backward(const at::Tensor& loss, std::optional<double> learning_rate = {},
                     detail::CallSite site = detail::CallSite::current());

  /// Collective. Runs forward, the loss and `backward` for one batch, with any `pp_size`, and
  /// returns the batch's mean loss on all stages. It splits the rows of `batch.data` (a tensor or a
  /// vector of tensors) and of `batch.target` into micro-batches. `loss_fn(output, target)`
  /// computes the loss of one micro-batch. Under `NoGradGuard` there is no backward.
  template <typename Model, typename Batch>
  at::Tensor pipeline_step(const PreparedModel<Model>& model, const Batch& batch,
                           detail::LossFunction loss_fn, PipelineStepOptions options = {},
                           detail::CallSite site = detail::CallSite::current()) {
    const detail::AtCallSite here(site);
    const auto forward = [&](const detail::StageValue& data) -> at::Tensor {
      auto output = model.forward(std::get<std::remove_cvref_t<decltype(batch.data)>>(data));
      if constexpr (std::same_as<Model, torch::jit::Module>) {
        return output.toTensor();
      } else {
        return output;
      }
    };
    return run_pipeline(*model.managed_, {batch.data, batch.target, forward, std::move(loss_fn),
                                          std::move(options)});
  }

  /// Scales the gradients down to a total norm of at most `max_norm`, and returns their norm before
  /// clipping. All ranks must call it. Until the window closes it clips nothing, and returns the
  /// norm of this rank's contribution from the current micro-batch.
  at::Tensor clip_grad_norm_(const std::vector<at::Tensor>& parameters, double max_norm,
                             double norm_type = 2,
                             detail::CallSite site = detail::CallSite::current());
  /// `clip_grad_norm_` for the `parameters()` of a TorchScript module.
  template <std::same_as<torch::jit::parameter_list> List>
  at::Tensor clip_grad_norm_(const List& parameters, double max_norm, double norm_type = 2,
                             detail::CallSite site = detail::CallSite::current()) {
    return clip_grad_norm_(detail::as_vector(parameters), max_norm, norm_type, site);
  }
  /// Clamps each element of the gradients to ±`clip_value`. All ranks must call it. Until the
  /// window closes it does nothing.
  void clip_grad_value_(const std::vector<at::Tensor>& parameters, double clip_value,
                        detail::CallSite site = detail::CallSite::current());
  template <std::same_as<torch::jit::parameter_list> List>
  void clip_grad_value_(const List& parameters, double clip_value,
                        detail::CallSite site = detail::CallSite::current()) {
    clip_grad_value_(detail::as_vector(parameters), clip_value, site);
  }

  [[nodiscard]] PrecisionType mixed_precision() const { return state().mixed_precision; }
  /// While the scope lasts, all of this thread's code runs under autocast, as prepared models do.
  /// Nothing changes if `mixed_precision` is off.
  Scope autocast(AutocastOptions options = {}) const;
  /// The loss scaler. There is no `unscale_`: the `backward` that closes a window also unscales.
  [[nodiscard]] const GradScaler& scaler() const;
  /// Whether some optimizer's last step was skipped because a gradient overflowed on some rank.
  [[nodiscard]] bool optimizer_step_was_skipped() const;

  /// Collective. Averages gradients through `hook` from now on, overriding the option `comm_hook`.
  /// An empty hook restores exact averaging. A job of one process never calls the hook.
  void register_comm_hook(CommHook hook, detail::CallSite site = detail::CallSite::current());

  /// Collective. Runs `loop` with each rank training on its own gradients. An optimizer's weights
  /// are averaged after every `local_sgd_steps` updates. At the end all weights are averaged, and
  /// all ranks get rank 0's optimizer state. If `loop` throws, each rank keeps its own weights.
  void local_sgd(int64_t local_sgd_steps, const std::function<void()>& loop,
                 detail::CallSite site = detail::CallSite::current());

  /// Collective. Runs `loop`, in which ranks may have different numbers of batches. A rank that has
  /// finished mirrors the others' training calls without data, so each update averages over the
  /// ranks that still have a batch. Once a rank has finished, the others may make only training
  /// calls, `should_stop` and `save_state`, and no other collective call.
  void join_uneven_inputs(const std::function<void()>& loop,
                          detail::CallSite site = detail::CallSite::current());

  /// Collective. Whether any rank has received SIGTERM or SIGUSR1. After the first call, these
  /// signals no longer end the process. The result is false from a window's first `backward` until
  /// its update, so `save_state` works whenever it is true. If you then `break` out of a loader's
  /// loop, the loader keeps its position.
  [[nodiscard]] bool should_stop(detail::CallSite site = detail::CallSite::current());

  /// Collective. Calls `train(batch_size)`, shrinking the size by a tenth until no rank runs out of
  /// memory, and returns that size. When one rank runs out, the others leave `train` at their next
  /// collective. That may be in the middle of an update, so build the model and optimizer in
  /// `train`.
  int64_t find_executable_batch_size(const std::function<void(int64_t)>& train,
                                     int64_t starting_batch_size = 128,
                                     detail::CallSite site = detail::CallSite::current());

  /// Returns copies of the model's parameters and buffers, on the CPU and in full precision.
  /// Collective if the model is sharded, tensor-parallel or pipelined.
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

  /// Returns the module that was passed to `prepare`.
  template <typename Model>
  [[nodiscard]] Model unwrap_model(const PreparedModel<Model>& model) const {
    return model.model_;
  }

  /// Makes the next loop over the loader skip its first `num_batches` batches on each rank.
  template <typename Batch>  // NOLINTNEXTLINE(*-nodiscard): the result is the same loader.
  DataLoader<Batch> skip_first_batches(const DataLoader<Batch>& loader, int64_t num_batches) const {
    skip_batches(loader, num_batches);
    return loader;
  }

 private:
  void backward_from(const at::Tensor& output, const at::Tensor& gradient, detail::CallSite site);
  void run_backward(const at::Tensor& loss, const BackwardOptions& options,
                    const std::function<void(const at::Tensor&)>& update);
  void summon(const detail::ModelTensors& tensors, const std::function<void()>& work,
              SummonOptions options) const;
  at::Tensor run_pipeline(detail::ManagedModel& model, const detail::PipelineCall& call);
  static void skip_batches(const detail::LoaderHandle& loader, int64_t batches);
  [[nodiscard]] torch::OrderedDict<std::string, at::Tensor> copy_tensors(
      const detail::ModelTensors& tensors) const;
};

}  // namespace accel
