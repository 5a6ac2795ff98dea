#include "optim/own_updates.hpp"

#include <ATen/Functions.h>

#include <cmath>
#include <unordered_set>

#include "base/report.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

// Newton and Schulz's iteration, which brings all singular values near 1.
at::Tensor orthogonalised(const at::Tensor& matrix, const MuonOptions& options) {
  constexpr std::array factors{3.4445, -4.7750, 2.0315};
  const bool is_tall = matrix.size(0) > matrix.size(1);
  at::Tensor wide = matrix.contiguous().to(at::kBFloat16);
  if (is_tall) wide = wide.t();
  wide = wide / wide.norm().clamp_min(options.eps());
  for (int64_t round = 0; round < options.ns_steps(); ++round) {
    const at::Tensor gram = wide.mm(wide.t());
    wide = at::addmm(wide, at::addmm(gram, gram, gram, factors[1], factors[2]), wide, factors[0]);
  }
  return is_tall ? wide.t() : wide;
}

// These four hold after `begin_step`.
double warmed_rate(const auto& options) {
  const int64_t step = options.progress.k;
  return step > options.warmup_steps()
             ? options.lr()
             : options.lr() *
                   (static_cast<double>(step) / static_cast<double>(options.warmup_steps()));
}

double weight_in_average(const auto& options) {
  return std::pow(options.progress.k, options.r()) *
         std::pow(options.progress.lr_max, options.weight_lr_power());
}

double momentum_of(const AdamWScheduleFreeOptions& options) { return std::get<0>(options.betas()); }
double momentum_of(const SGDScheduleFreeOptions& options) { return options.momentum(); }

// `z` follows the gradients. The weight lies between it and the average of all its values.
void follow_average(const auto& options, const at::Tensor& weight, at::Tensor direction,
                    OwnState& state) {
  if (!state.z.defined()) state.z = weight.detach().clone();
  if (options.weight_decay() != 0) direction = direction.add(weight, options.weight_decay());
  const double sum = options.progress.weight_sum;
  const double share = sum > 0 ? weight_in_average(options) / sum : 0;
  const double rate = warmed_rate(options);
  weight.lerp_(state.z, share).add_(direction, rate * ((momentum_of(options) * (1 - share)) - 1));
  state.z.sub_(direction, rate);
}

void if_schedule_free(torch::optim::OptimizerOptions& options, const auto& use) {
  if (auto* adam = dynamic_cast<AdamWScheduleFreeOptions*>(&options)) use(*adam);
  if (auto* sgd = dynamic_cast<SGDScheduleFreeOptions*>(&options)) use(*sgd);
}

at::Tensor at_least_float(const at::Tensor& tensor) {
  return tensor.to(c10::promoteTypes(tensor.scalar_type(), at::kFloat));
}

at::Tensor clamped_gradient(const at::Tensor& weight, double limit) {
  const at::Tensor gradient = at_least_float(weight.grad());
  return limit > 0 ? gradient.clamp(-limit, limit) : gradient;
}

void descend(const at::Tensor& weight, const at::Tensor& direction, double rate, double decay) {
  const at::Tensor values = at_least_float(weight);
  if (decay != 0) values.mul_(1 - (rate * decay));
  values.add_(direction, -rate);
  if (!values.is_same(weight)) weight.copy_(values);
}

at::Tensor root_mean_square(const at::Tensor& tensor) {
  return tensor.norm() / std::sqrt(tensor.numel());
}

}  // namespace

void begin_step(torch::optim::OptimizerOptions& options) {
  if_schedule_free(options, [](auto& own) {
    AverageProgress& progress = own.progress;
    if (!progress.train_mode)
      fail("a schedule-free optimizer cannot step after its eval(). Call its train() first.");
    ++progress.k;
    progress.lr_max = std::max(progress.lr_max, warmed_rate(own));
    progress.weight_sum += weight_in_average(own);
  });
}

void set_train_mode(torch::optim::Optimizer& optimizer, bool trains) {
  const at::NoGradGuard no_gradients;
  std::unordered_set<void*> seen;
  std::vector<std::function<void()>> changes;
  for (auto& group : optimizer.param_groups()) {
    if_schedule_free(group.options(), [&](auto& own) {
      if (own.progress.train_mode == trains) return;
      changes.emplace_back([&own, trains] { own.progress.train_mode = trains; });
      const double share = trains ? 1 - momentum_of(own) : 1 - (1 / momentum_of(own));
      for (const at::Tensor& weight : group.params()) {
        const auto state = optimizer.state().find(identity(weight));
        if (state == optimizer.state().end() || !seen.insert(identity(weight)).second) continue;
        const at::Tensor z = dynamic_cast<OwnState&>(*state->second).z;
        if (z.sizes() != weight.sizes())
          fail(
              "this optimizer's state is sharded. Call train() and eval() on the prepared "
              "optimizer.");
        changes.emplace_back([weight, z, share] { weight.lerp_(z, share); });
      }
    });
  }
  for (const auto& change : changes) change();
}

void update_weight(const MuonOptions& options, const at::Tensor& weight, OwnState& state) {
  at::Tensor& momentum = state.momentum_buffer;
  if (!momentum.defined()) momentum = at::zeros_like(weight);
  momentum.lerp_(weight.grad(), 1 - options.momentum());
  const at::Tensor own =
      options.nesterov() ? weight.grad().lerp(momentum, options.momentum()) : momentum;
  const at::Tensor direction =
      orthogonalised(WeightParts::whole(weight, own.to(at::kBFloat16)), options);
  const auto rows = static_cast<double>(direction.size(0));
  const auto columns = static_cast<double>(direction.size(1));
  const double factor = options.match_rms_adamw() ? 0.2 * std::sqrt(std::max(rows, columns))
                                                  : std::sqrt(std::max(1.0, rows / columns));
  weight.mul_(1 - (options.lr() * options.weight_decay()))
      .add_(WeightParts::own(weight, direction), -options.lr() * factor);
}

void update_weight(const AdamWScheduleFreeOptions& options, const at::Tensor& weight,
                   OwnState& state) {
  const double beta = std::get<1>(options.betas());
  if (!state.exp_avg_sq.defined()) state.exp_avg_sq = at::zeros_like(weight);
  state.exp_avg_sq.mul_(beta).addcmul_(weight.grad(), weight.grad(), 1 - beta);
  const at::Tensor spread =
      state.exp_avg_sq.div(1 - std::pow(beta, options.progress.k)).sqrt_().add_(options.eps());
  follow_average(options, weight, weight.grad() / spread, state);
}

void update_weight(const SGDScheduleFreeOptions& options, const at::Tensor& weight,
                   OwnState& state) {
  follow_average(options, weight, weight.grad(), state);
}

void update_weight(const LomoOptions& options, const at::Tensor& weight, OwnState& /*state*/) {
  descend(weight, clamped_gradient(weight, options.clip_grad_value()), options.lr(),
          options.weight_decay());
}

void update_weight(const AdaLomoOptions& options, const at::Tensor& weight, OwnState& state) {
  const at::Tensor whole =
      WeightParts::whole(weight, clamped_gradient(weight, options.clip_grad_value()));
  if (whole.numel() == 0) return;
  const double beta = 1 - std::pow(state.step, options.decay_rate());
  const auto follow = [&](at::Tensor& mean, const at::Tensor& sample) {
    mean = (mean.defined() ? mean.to(sample) : at::zeros_like(sample))
               .mul_(beta)
               .add_(sample, 1 - beta);
    return mean;
  };
  const at::Tensor gradient = whole.dim() > 1 ? whole.flatten(1) : whole.reshape(-1);
  const at::Tensor squares = gradient.square() + std::get<0>(options.eps());
  at::Tensor direction;
  if (gradient.dim() > 1) {
    const at::Tensor rows = follow(state.exp_avg_sq_row, squares.mean(1));
    direction = (rows / rows.mean()).rsqrt_().unsqueeze(1) *
                follow(state.exp_avg_sq_col, squares.mean(0)).rsqrt();
  } else {
    direction = follow(state.exp_avg_sq_row, squares).rsqrt();
  }
  direction.mul_(gradient);
  direction.div_((root_mean_square(direction) / options.clip_threshold()).clamp_min_(1));
  const auto size =
      root_mean_square(at_least_float(WeightParts::whole(weight, weight.detach()))).item<double>();
  descend(weight, WeightParts::own(weight, direction.view(whole.sizes())),
          options.lr() * std::max(std::get<1>(options.eps()), size), options.weight_decay());
}

}  // namespace accel::detail
