// What a model's own code can call. Each also works without an Accelerator.
#include <accel/recompute.hpp>
#include <accel/sharding.hpp>
#include <accel/sync_batch_norm.hpp>

#include "api/runtime.hpp"
#include "parallel/tensor/layers.hpp"
#include "rewrite/recomputation.hpp"
#include "torch_internals/tensors.hpp"
#include "trace/recorder.hpp"
#include "weights/deferred_init.hpp"

namespace accel {

void detail::run_marked_region(const std::vector<at::Tensor>& inputs,
                               const std::function<void()>& run, Replay replay) {
  if (Recorder* recorder = Recorder::active(); recorder != nullptr && recorder->record_region(run))
    return;
  RecomputePolicy policy;
  if (const Runtime* runtime = live_runtime()) {
    runtime->step->note_marked_region();
    policy = {.device = runtime->job.state.device,
              .enabled = runtime->settings.activation_checkpointing.value_or(true),
              .kept_segments = runtime->settings.no_recompute_segments};
  }
  if (!inputs.empty() && !inputs.front().is_cpu()) policy.device = inputs.front().device();
  run_region(policy, inputs, run, std::move(replay));
}

at::Tensor vocab_parallel_cross_entropy(
    const at::Tensor& logits, const at::Tensor& target, int64_t vocab_size,
    const torch::nn::functional::CrossEntropyFuncOptions& options) {
  const detail::Runtime* runtime = detail::live_runtime();
  const auto group = runtime != nullptr ? make_tensor_group(runtime->job) : nullptr;
  const bool gathers = runtime != nullptr && !runtime->settings.model_parallel.vocab_parallel_loss;
  return detail::parallel_cross_entropy(group, gathers, logits, target, vocab_size, options);
}

Scope init_empty_weights() {
  return Scope(
      [scope = std::make_shared<detail::DeferredInitScope>()]() mutable { scope.reset(); });
}

at::Tensor SyncBatchNormImpl::forward(const at::Tensor& input) {
  const detail::Runtime* runtime = detail::live_runtime();
  if (!is_training() || runtime == nullptr || runtime->step->batch_group()->ranks->size() == 1) {
    return BatchNormImplBase::forward(input);
  }
  // Not through the base class, which refuses a rank's batch of one sample.
  _check_input_dim(input);
  double momentum = options.momentum().value_or(0);
  if (num_batches_tracked.defined()) {
    num_batches_tracked += 1;
    if (!options.momentum()) momentum = 1 / num_batches_tracked.item<double>();
  }
  return detail::sync_batch_norm(runtime->step->batch_group(), {.input = input,
                                                                .weight = weight,
                                                                .bias = bias,
                                                                .running_mean = running_mean,
                                                                .running_var = running_var,
                                                                .momentum = momentum,
                                                                .eps = options.eps()});
}

void SyncBatchNormImpl::pretty_print(std::ostream& stream) const {
  stream << "accel::SyncBatchNorm(" << options.num_features() << ")";
}

void SyncBatchNormImpl::_check_input_dim(const at::Tensor& input) {
  if (input.dim() < 2) {
    detail::fail("SyncBatchNorm needs an input of [batch, channels, ...], not {}",
                 detail::describe(input));
  }
}

}  // namespace accel
