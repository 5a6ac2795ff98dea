#include "training/loss_scaling.hpp"

#include <ATen/Functions.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "torch_internals/kernels.hpp"
#include "training/clipping.hpp"

namespace accel::detail {
namespace {

// Whether the last reduction left an infinity or NaN in a weight's gradient on some rank.
struct Overflow final : Weight::Attachment {
  explicit Overflow(const Weight& /*weight*/) {}
  bool is_found = false;
};

}  // namespace

LossScaling::LossScaling(const ScalerSettings& settings) : settings_(settings) {
  scaler_.enabled_ = settings.enabled;
  if (settings.enabled) scaler_.scale_ = static_cast<float>(settings.init_scale);
  at_reduction_ = scaler_;
}

void LossScaling::scale(WeightStore& store) {
  if (!settings_.enabled || factor_) return;
  factor_ = scaler_.get_scale();
  for (const Weight* weight : store.all()) weight->scale_gradient(*factor_);
}

void LossScaling::unscale(WeightStore& store) {
  if (!settings_.enabled) return;
  const Job& job = store.job();
  const WeightList weights = store.all();
  std::vector<at::Tensor> tensors;
  for (Weight* weight : weights) {
    tensors.push_back(weight->local());
    weight->attachment<Overflow>().is_found = false;
  }
  const auto found = scale_and_check(gradients_of(tensors), 1 / factor(), job.state.device);
  factor_.reset();
  at_reduction_ = scaler_;
  was_refused_ = false;
  job.groups.gradient->require_same("the scaler's check for overflows");
  job.groups.gradient->all_reduce(found, ReduceOp::Max);
  if (found.item<float>() == 0) return;

  // This is rare enough for a second pass. It cannot wait for the step, since clipping may come
  // first and hide an infinity.
  std::vector<at::Tensor> flags;
  flags.reserve(weights.size());
  for (const at::Tensor& tensor : tensors) {
    flags.push_back(scale_and_check(gradients_of({tensor}), 1, job.state.device));
  }
  auto all = at::stack(flags);
  job.groups.gradient->all_reduce(all, ReduceOp::Max);
  all = all.cpu();
  for (int64_t index = 0; index < all.numel(); ++index) {
    weights[index]->attachment<Overflow>().is_found = all.accessor<float, 1>()[index] != 0;
  }
}

void LossScaling::restore(const State& state) {
  if (!settings_.dynamic) return;
  scaler_.scale_ = state.scale;
  scaler_.clean_updates_ = state.clean_updates;
  scaler_.overflows_ = state.overflows;
  at_reduction_ = scaler_;
}

bool LossScaling::judge(WeightStore& store, std::span<const at::Tensor> tensors) {
  if (!settings_.enabled) return true;
  bool overflowed = std::ranges::any_of(store.find_all(tensors), [](Weight* weight) {
    return weight->attachment<Overflow>().is_found;
  });
  if (Communicator& ranks = *store.job().groups.model; ranks.size() > 1) {
    ranks.require_same("the scaler's verdict");
    overflowed = ranks.all_reduce_number(overflowed ? 1 : 0, ReduceOp::Max) > 0;
  }
  was_refused_ = was_refused_ || overflowed;
  scaler_ = at_reduction_;
  if (settings_.dynamic) update(was_refused_);
  skips_in_a_row_ = overflowed ? skips_in_a_row_ + 1 : 0;
  if (overflowed && is_hopeless()) {
    fail(
        "gradients are not finite even at a loss scale of {:g}, which can fall no further, so "
        "updates are being skipped. The model has diverged, a batch holds NaN, or the forward "
        "overflows fp16: check the data, or use bf16.",
        at_reduction_.get_scale());
  }
  return !overflowed;
}

bool LossScaling::is_hopeless() const {
  constexpr double least_half = 0x1p-24;  // Below it, the gradient of an fp16 loss is 0.
  constexpr int64_t most_skips = 100;
  return settings_.dynamic ? at_reduction_.get_scale() <= std::max(least_half, settings_.min_scale)
                           : skips_in_a_row_ >= most_skips;
}

// The scale is a float32 and moves by float64 factors, as in PyTorch.
void LossScaling::update(bool overflowed) {
  using Float = std::numeric_limits<float>;
  const double scale = scaler_.scale_;
  if (overflowed) {
    scaler_.clean_updates_ = 0;
    if (++scaler_.overflows_ < settings_.backoff_interval) return;
    // A scale of 0 could never grow again.
    const double least = std::min(scale, std::max<double>(settings_.min_scale, Float::min()));
    scaler_.scale_ = static_cast<float>(std::max(least, scale * settings_.backoff_factor));
  } else if (++scaler_.clean_updates_ >= settings_.growth_interval) {
    const double grown = scale * settings_.growth_factor;
    if (grown <= Float::max()) scaler_.scale_ = static_cast<float>(grown);
    scaler_.clean_updates_ = 0;
  }
  scaler_.overflows_ = 0;
}

}  // namespace accel::detail
