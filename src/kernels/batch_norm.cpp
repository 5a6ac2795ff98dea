#include "kernels/batch_norm.hpp"

#include <ATen/Functions.h>

#include "kernels/loops/channels.hpp"
#include "torch_internals/cpu_loops.hpp"
#include "torch_internals/opaque_call.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

// Each chunk of rows has sums of its own, so that the result does not depend on the threads.
class ChannelChunks {
 public:
  explicit ChannelChunks(const at::Tensor& x)
      : all_{.rows = x.numel() / x.size(1), .channels = x.size(1), .x = floats_of(x)} {}

  /// `work` gets a chunk and the index of its first element.
  void for_each(c10::function_ref<void(const ChannelRows&, int64_t)> work) const {
    for_each_row(divide_up(all_.rows, chunk_rows), chunk_rows * all_.channels, [&](int64_t chunk) {
      const int64_t first = chunk * chunk_rows * all_.channels;
      work({.rows = std::min(chunk_rows, all_.rows - (chunk * chunk_rows)),
            .channels = all_.channels,
            .x = all_.x + first},
           first);
    });
  }

  /// `work` also gets two zeros for each channel. Returns those of all chunks, in float64.
  [[nodiscard]] at::Tensor collect(
      c10::function_ref<void(const ChannelRows&, int64_t, float*)> work) const {
    const at::Tensor found =
        at::zeros({divide_up(all_.rows, chunk_rows), 2, all_.channels}, at::kFloat);
    for_each([&](const ChannelRows& chunk, int64_t first) {
      work(chunk, first, floats_in(found) + (2 * first / chunk_rows));
    });
    return found.to(at::kDouble);
  }

  /// Each channel's mean and biased variance.
  [[nodiscard]] Tensors moments() const {
    const at::Tensor found = collect(
        [](const ChannelRows& chunk, int64_t /*first*/, float* own) { chunk.moments(own); });
    const at::Tensor counts =
        at::arange(all_.rows, 0, -chunk_rows, at::kDouble).clamp_max_(chunk_rows);
    const at::Tensor means = found.select(1, 0);
    const at::Tensor mean = counts.matmul(means).div_(all_.rows);
    const at::Tensor squares = counts.matmul((means - mean).square_()) + found.select(1, 1).sum(0);
    return {mean.to(at::kFloat), squares.div_(all_.rows).to(at::kFloat)};
  }

 private:
  static constexpr int64_t chunk_rows = 128;
  ChannelRows all_;
};

// The inputs are x, the weight, the bias and maybe a residual.
class BatchNormKernel final : public Kernel {
 public:
  BatchNormKernel(at::Tensor mean, at::Tensor inverse_deviation, bool rectifies)
      : mean_(std::move(mean)),
        inverse_deviation_(std::move(inverse_deviation)),
        rectifies_(rectifies) {}

  [[nodiscard]] Tensors forward(const Tensors& inputs) const override {
    const at::Tensor result = at::empty_like(inputs[0]);
    const at::Tensor scale = inverse_deviation_ * inputs[1];
    ChannelChunks(inputs[0]).for_each([&](const ChannelRows& chunk, int64_t first) {
      chunk.normalise(floats_of(mean_), floats_of(scale), floats_of(inputs[2]),
                      inputs.size() > 3 ? floats_of(inputs[3]) + first : nullptr, rectifies_,
                      floats_in(result) + first);
    });
    return rectifies_ ? Tensors{result, result} : Tensors{result};
  }

  [[nodiscard]] Tensors backward(const KernelBackward& pass) const override {
    const at::Tensor& x = pass.inputs[0];
    const ChannelChunks chunks(x);
    const at::Tensor gradient = pass.gradient.movedim(1, -1).contiguous();
    const at::Tensor passed = at::empty_like(x);
    const auto sum_chunk = [&](const ChannelRows& chunk, int64_t first, float* own) {
      chunk.sum_gradient(floats_of(mean_), floats_of(gradient) + first,
                         rectifies_ ? floats_of(pass.notes[0]) + first : nullptr,
                         floats_in(passed) + first, own);
    };
    const at::Tensor sums = chunks.collect(sum_chunk).sum(0).to(at::kFloat);
    Tensors results{{}, sums[1] * inverse_deviation_, sums[0].clone()};
    const bool has_residual = pass.inputs.size() > 3;
    if (has_residual) results.push_back(passed);
    if (!pass.needs_gradient[0]) return results;

    const int64_t rows = x.numel() / x.size(1);
    const at::Tensor scale = inverse_deviation_ * pass.inputs[1];
    const at::Tensor offset = results[2] / rows;
    const at::Tensor slope = results[1] * inverse_deviation_ / rows;
    results[0] = has_residual ? at::empty_like(x) : passed;
    chunks.for_each([&](const ChannelRows& chunk, int64_t first) {
      chunk.spread_gradient(floats_of(mean_), floats_of(scale), floats_of(offset), floats_of(slope),
                            floats_of(passed) + first, floats_in(results[0]) + first);
    });
    return results;
  }

  [[nodiscard]] at::Tensor gradient_of_plain_form(const KernelBackward& pass) const override {
    return rectifies_ ? at::threshold_backward(pass.gradient, pass.notes[0].detach(), 0)
                      : pass.gradient;
  }
  [[nodiscard]] bool reads_in_backward(size_t input,
                                       const std::vector<bool>& /*needs_gradient*/) const override {
    return input < 2;
  }

 private:
  at::Tensor mean_;
  at::Tensor inverse_deviation_;
  bool rectifies_;
};

bool suits_batch_norm(const BatchNormCall& call) {
  const at::Tensor& x = call.x;
  if (!suits_kernels(x) || x.dim() < 2 || x.numel() == x.size(1)) return false;
  const bool has_channels_last =
      x.dim() == 2 ? x.is_contiguous()
                   : x.dim() == 4 && x.is_contiguous(at::MemoryFormat::ChannelsLast);
  const auto fits = [&](const at::Tensor& vector) {
    return suits_kernels(vector) && vector.dim() == 1 && vector.is_contiguous() &&
           vector.size(0) == x.size(1);
  };
  const auto can_run = [&](const at::Tensor& vector) {
    return fits(vector) && !vector.requires_grad();
  };
  const bool has_statistics = call.running_mean.defined() || call.running_var.defined();
  return has_channels_last && fits(call.weight) && fits(call.bias) &&
         (!has_statistics || (can_run(call.running_mean) && can_run(call.running_var))) &&
         (!call.residual.defined() ||
          (suits_kernels(call.residual) && call.residual.sizes() == x.sizes() &&
           call.residual.strides() == x.strides()));
}

}  // namespace

std::optional<at::Tensor> fast_batch_norm(const BatchNormCall& call) {
  if (!suits_batch_norm(call)) return std::nullopt;
  const Tensors moments = call_opaquely({call.x}, [&] { return ChannelChunks(call.x).moments(); });
  // These writes stay outside the kernel, so that recomputation sees them and can undo them.
  if (call.running_mean.defined()) {
    const double rows = static_cast<double>(call.x.numel()) / static_cast<double>(call.x.size(1));
    untracked(call.running_mean).lerp_(moments[0], call.momentum);
    untracked(call.running_var).lerp_(moments[1] * (rows / (rows - 1)), call.momentum);
  }
  Tensors inputs{call.x, call.weight, call.bias};
  if (call.residual.defined()) inputs.push_back(call.residual);
  return run_kernel(std::make_shared<BatchNormKernel>(moments[0], (moments[1] + call.eps).rsqrt(),
                                                      call.rectifies),
                    inputs, [eps = call.eps](const Tensors& given) {
                      const at::Tensor result =
                          at::batch_norm(given[0], given[1], given[2], {}, {}, /*training=*/true, 0,
                                         eps, /*cudnn_enabled=*/false);
                      return given.size() > 3 ? result + given[3] : result;
                    });
}

}  // namespace accel::detail
