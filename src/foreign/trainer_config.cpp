#include "foreign/trainer_config.hpp"

#include <accel/schedules.hpp>

#include <torch/optim.h>

#include "base/report.hpp"
#include "foreign/section.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

namespace optim = torch::optim;

ConfiguredLoss read_cross_entropy(Section& keys) {
  constexpr int64_t any = std::numeric_limits<int64_t>::min();
  const int64_t class_dim = keys.integer("class_dim", -1, any);
  const int64_t ignored = keys.integer("ignore_index", -100, any);
  const double smoothing = keys.number("label_smoothing", 0, 1);
  const auto compute = [=](const at::Tensor& output, const at::Tensor& target) {
    if (class_dim < -output.dim() || class_dim >= output.dim())
      fail("class_dim is {}, but the model's output is {}", class_dim, describe(output));
    const at::Tensor logits = output.movedim(class_dim, -1);
    const bool is_soft = target.is_floating_point();
    if (target.sizes() != (is_soft ? output.sizes() : logits.sizes().slice(0, logits.dim() - 1))) {
      fail(
          "the model's output is {} with the classes on dim {}, but the target is {}. It needs "
          "integers without that dim, or probabilities of the output's shape.",
          describe(output), class_dim, describe(target));
    }
    const auto rows = [&](const at::Tensor& tensor) {
      return tensor.reshape({-1, logits.size(-1)});
    };
    const at::Tensor wanted = is_soft ? rows(target.movedim(class_dim, -1)).to(output.dtype())
                                      : target.reshape(-1).to(at::kLong);
    return at::cross_entropy_loss(rows(logits), wanted, {}, at::Reduction::Mean,
                                  is_soft ? -100 : ignored, smoothing);
  };
  const auto count = [=](const at::Tensor& target) {
    if (!target.is_floating_point()) return target.to(at::kLong).ne(ignored).sum().item<double>();
    return static_cast<double>(target.numel()) / static_cast<double>(target.size(class_dim));
  };
  return {compute, count};
}

ConfiguredLoss read_loss(Section& keys) {
  const std::string type = keys.type({"mse", "l1", "huber", "bce_with_logits", "cross_entropy"});
  if (type == "cross_entropy") return read_cross_entropy(keys);
  const double delta = type == "huber" ? keys.number("delta", 1) : 1;
  const auto compute = [=](const at::Tensor& output, const at::Tensor& target) {
    // LibTorch would broadcast them.
    if (output.sizes() != target.sizes())
      fail("the model's output is {}, but the target is {}", describe(output), describe(target));
    const at::Tensor wanted = target.to(output.dtype());
    if (type == "mse") return at::mse_loss(output, wanted);
    if (type == "l1") return at::l1_loss(output, wanted);
    if (type == "huber") return at::huber_loss(output, wanted, at::Reduction::Mean, delta);
    return at::binary_cross_entropy_with_logits(output, wanted);
  };
  return {compute, [](const at::Tensor& target) { return static_cast<double>(target.numel()); }};
}

template <typename Optimizer, typename Options>
decltype(TrainerConfig::make_optimizer) read_shared_options(Section& keys, Options options) {
  options.lr(keys.number("lr", options.lr()));
  options.weight_decay(keys.number("weight_decay", options.weight_decay()));
  if constexpr (requires { options.eps(); }) options.eps(keys.number("eps", options.eps()));
  if constexpr (requires { options.momentum(); }) options.momentum(keys.number("momentum", 0));
  if constexpr (requires { options.nesterov(); }) options.nesterov(keys.boolean("nesterov"));
  if constexpr (requires { options.betas(); }) options.betas(keys.betas(options.betas()));
  if constexpr (requires { options.amsgrad(); }) options.amsgrad(keys.boolean("amsgrad"));
  if constexpr (requires { options.alpha(); })
    options.alpha(keys.number("alpha", options.alpha(), 1));
  return [options](const std::vector<at::Tensor>& weights) {
    return std::make_unique<Optimizer>(weights, options);
  };
}

decltype(TrainerConfig::make_optimizer) read_optimizer(Section& keys) {
  const std::string type = keys.type({"sgd", "adam", "adamw", "rmsprop", "adagrad"});
  if (type == "sgd") return read_shared_options<optim::SGD>(keys, optim::SGDOptions(1e-3));
  if (type == "adam") return read_shared_options<optim::Adam>(keys, optim::AdamOptions());
  if (type == "adamw") return read_shared_options<optim::AdamW>(keys, optim::AdamWOptions());
  if (type == "rmsprop") return read_shared_options<optim::RMSprop>(keys, optim::RMSpropOptions());
  return read_shared_options<optim::Adagrad>(keys, optim::AdagradOptions());
}

template <typename Schedule, typename... Arguments>
decltype(TrainerConfig::make_schedule) schedule_maker(Arguments... arguments) {
  return [=](optim::Optimizer& optimizer) {
    return std::make_unique<Schedule>(optimizer, arguments...);
  };
}

decltype(TrainerConfig::make_schedule) read_schedule(Section& keys) {
  const std::string type = keys.type({"constant", "linear", "cosine", "polynomial", "step"});
  if (type == "step") {
    const int64_t size = keys.integer("step_size", std::nullopt, 1);
    return schedule_maker<LambdaLR>([size, gamma = keys.number("gamma", 0.1)](int64_t step) {
      const int64_t decays = step / size;
      return std::pow(gamma, decays);
    });
  }
  const int64_t warmup_steps = keys.integer("warmup_steps", 0);
  if (type == "constant") return schedule_maker<WarmupLR>(warmup_steps);
  const DecayOptions decay{.total_steps = keys.integer("total_steps", std::nullopt, 1),
                           .warmup_steps = warmup_steps,
                           .final_factor = keys.number("final_factor", 0, 1)};
  if (type == "linear") return schedule_maker<LinearDecayLR>(decay);
  if (type == "cosine") return schedule_maker<CosineDecayLR>(decay);
  return schedule_maker<PolynomialDecayLR>(decay, keys.number("power", 1));
}

template <typename Result>
Result read_section(Section& parent, const std::string& key, Result (*read)(Section&)) {
  auto keys = parent.section(key);
  if (!keys) return {};
  Result result = read(*keys);
  keys->finish();
  return result;
}

}  // namespace

TrainerConfig read_trainer_config(std::string_view text) {
  Section keys(parse_document(text, std::string(trainer_config_name)));
  TrainerConfig config{.loss = read_section(keys, "loss", read_loss),
                       .make_optimizer = read_section(keys, "optimizer", read_optimizer),
                       .make_schedule = read_section(keys, "schedule", read_schedule),
                       .exported = {.eval_program = keys.text("eval_program").value_or(""),
                                    .allow_eval_mode = keys.boolean("allow_eval_mode")}};
  keys.finish();
  if (config.make_schedule && !config.make_optimizer)
    fail("{} has a schedule, but no optimizer", trainer_config_name);
  return config;
}

}  // namespace accel::detail
