#include "optim/own_optimizers.hpp"

#include <torch/optim/serialize.h>

#include <cmath>
#include <unordered_set>

#include "base/report.hpp"
#include "optim/own_updates.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

using torch::optim::Optimizer;
using torch::optim::OptimizerOptions;
using torch::optim::OptimizerParamGroup;

thread_local const WeightParts* active_parts = nullptr;

OptionFields with_average(auto& options, OptionFields fields) {
  fields.insert(fields.end(), {{"lr", &options.lr()},
                               {"weight_decay", &options.weight_decay()},
                               {"warmup_steps", &options.warmup_steps()},
                               {"r", &options.r()},
                               {"weight_lr_power", &options.weight_lr_power()},
                               {"k", &options.progress.k},
                               {"weight_sum", &options.progress.weight_sum},
                               {"lr_max", &options.progress.lr_max},
                               {"train_mode", &options.progress.train_mode}});
  return fields;
}

void require_in_range(OptimizerOptions& options) {
  const bool divides_by_momentum = is_schedule_free(options);
  const auto check = [&](std::string_view name, double value) {
    if (name == "lr_max" || name == "r") return;
    const bool is_share = name == "momentum" || name == "betas";
    const bool is_valid =
        std::isfinite(value) && (name == "decay_rate" ? value <= 0 : value >= 0) &&
        (!is_share || value < 1) &&
        (value != 0 || !(name == "clip_threshold" || (is_share && divides_by_momentum)));
    if (!is_valid) fail("an optimizer's {} cannot be {}", name, value);
  };
  for (const auto& [name, field] : own_fields(options)) {
    std::visit(
        [&, key = name]<typename Value>(const Value* value) {
          if constexpr (std::is_arithmetic_v<Value>) {
            check(key, static_cast<double>(*value));
          } else {
            std::apply([&](auto... parts) { (check(key, parts), ...); }, *value);
          }
        },
        field);
  }
}

void require_dense_gradient(const at::Tensor& weight) {
  if (weight.grad().defined() && weight.grad().layout() != at::kStrided)
    fail("this optimizer cannot take the sparse gradient of a {} weight. Use SparseAdam.",
         describe(weight));
}

template <typename Options>
void step_weight(Optimizer& optimizer, const OptimizerOptions& options, const at::Tensor& weight) {
  auto& entry = optimizer.state()[identity(weight)];
  if (!entry) entry = std::make_unique<OwnState>();
  auto& state = dynamic_cast<OwnState&>(*entry);
  ++state.step;
  update_weight(dynamic_cast<const Options&>(options), weight, state);
}

}  // namespace

OptionFields own_fields(OptimizerOptions& options) {
  if (auto* muon = dynamic_cast<MuonOptions*>(&options)) {
    return {{"lr", &muon->lr()},
            {"weight_decay", &muon->weight_decay()},
            {"momentum", &muon->momentum()},
            {"nesterov", &muon->nesterov()},
            {"eps", &muon->eps()},
            {"ns_steps", &muon->ns_steps()},
            {"match_rms_adamw", &muon->match_rms_adamw()}};
  }
  if (auto* adam = dynamic_cast<AdamWScheduleFreeOptions*>(&options))
    return with_average(*adam, {{"betas", &adam->betas()}, {"eps", &adam->eps()}});
  if (auto* sgd = dynamic_cast<SGDScheduleFreeOptions*>(&options))
    return with_average(*sgd, {{"momentum", &sgd->momentum()}});
  if (auto* lomo = dynamic_cast<LomoOptions*>(&options)) {
    return {{"lr", &lomo->lr()},
            {"weight_decay", &lomo->weight_decay()},
            {"clip_grad_value", &lomo->clip_grad_value()}};
  }
  auto* adaptive = dynamic_cast<AdaLomoOptions*>(&options);
  if (adaptive == nullptr) return {};
  return {{"lr", &adaptive->lr()},
          {"clip_threshold", &adaptive->clip_threshold()},
          {"eps", &adaptive->eps()},
          {"decay_rate", &adaptive->decay_rate()},
          {"weight_decay", &adaptive->weight_decay()},
          {"clip_grad_value", &adaptive->clip_grad_value()}};
}

std::vector<const char*> own_needed_fields(const OptimizerOptions& options) {
  if (typeid(options) == typeid(MuonOptions)) return {"momentum_buffer"};
  if (typeid(options) == typeid(SGDScheduleFreeOptions)) return {"z"};
  if (typeid(options) == typeid(AdamWScheduleFreeOptions)) return {"z", "exp_avg_sq"};
  return {};
}

void write_options(const OptimizerOptions& options, torch::serialize::OutputArchive& archive) {
  const auto copy = options.clone();
  for (const auto& [name, field] : own_fields(*copy))
    archive.write(name, std::visit([](const auto* value) { return c10::IValue(*value); }, field));
}

void read_options(OptimizerOptions& options, torch::serialize::InputArchive& archive) {
  for (const auto& [name, field] : own_fields(options)) {
    c10::IValue saved;
    archive.read(name, saved);
    std::visit([&]<typename Value>(Value* value) { *value = saved.to<Value>(); }, field);
  }
}

StateFields OwnState::fields() {
  return {
      .step = &step,
      .tensors = {{"momentum_buffer", &momentum_buffer}, {"z", &z}, {"exp_avg_sq", &exp_avg_sq}},
      .vectors = {{"exp_avg_sq_row", &exp_avg_sq_row}, {"exp_avg_sq_col", &exp_avg_sq_col}}};
}

void OwnState::serialize(torch::serialize::OutputArchive& archive) const {
  OwnState copy = *this;
  const StateFields all = copy.fields();
  archive.write("step", c10::IValue(step));
  for (const auto& list : {all.tensors, all.vectors}) {
    for (const auto& [name, tensor] : list) {
      if (tensor->defined()) archive.write(name, *tensor, /*is_buffer=*/true);
    }
  }
}

void OwnState::serialize(torch::serialize::InputArchive& archive) {
  const StateFields all = fields();
  c10::IValue count;
  archive.read("step", count);
  step = count.toInt();
  for (const auto& list : {all.tensors, all.vectors}) {
    for (const auto& [name, tensor] : list) archive.try_read(name, *tensor, /*is_buffer=*/true);
  }
}

WeightParts::WeightParts() : outer_(std::exchange(active_parts, this)) {}

WeightParts::~WeightParts() { active_parts = outer_; }

at::Tensor WeightParts::whole(const at::Tensor& weight, const at::Tensor& own) {
  return active_parts != nullptr ? active_parts->gather(weight, own) : own;
}

at::Tensor WeightParts::own(const at::Tensor& weight, const at::Tensor& whole) {
  return active_parts != nullptr ? active_parts->take(weight, whole) : whole;
}

bool is_schedule_free(const OptimizerOptions& options) {
  return typeid(options) == typeid(AdamWScheduleFreeOptions) ||
         typeid(options) == typeid(SGDScheduleFreeOptions);
}

bool is_lomo(const Optimizer& optimizer) {
  return typeid(optimizer) == typeid(Lomo) || typeid(optimizer) == typeid(AdaLomo);
}

bool is_own_optimizer(const Optimizer& optimizer) {
  const std::type_info& type = typeid(optimizer);
  return is_lomo(optimizer) || type == typeid(Muon) || type == typeid(AdamWScheduleFree) ||
         type == typeid(SGDScheduleFree);
}

void update_by_lomo(Optimizer& optimizer, OptimizerOptions& options, const at::Tensor& weight) {
  const at::NoGradGuard no_gradients;
  require_dense_gradient(weight);
  typeid(optimizer) == typeid(Lomo) ? step_weight<LomoOptions>(optimizer, options, weight)
                                    : step_weight<AdaLomoOptions>(optimizer, options, weight);
}

template <typename Options>
OwnOptimizer<Options>::OwnOptimizer(const std::vector<OptimizerParamGroup>& param_groups,
                                    const Options& defaults)
    : Optimizer(std::vector<OptimizerParamGroup>(), std::make_unique<Options>(defaults)) {
  for (const auto& group : param_groups) add_param_group(group);
}

template <typename Options>
void OwnOptimizer<Options>::add_param_group(const OptimizerParamGroup& group) {
  for (const at::Tensor& weight : group.params()) {
    if (weight.layout() != at::kStrided || weight.is_complex())
      fail("this optimizer needs dense, real weights, but was given a {} {}",
           c10::str(weight.layout()), describe(weight));
    if (std::same_as<Options, MuonOptions> && weight.dim() != 2)
      fail("Muon takes only matrices, but was given a {}. Give that to AdamW.", describe(weight));
  }
  auto options = (group.has_options() ? group.options() : defaults()).clone();
  if (dynamic_cast<const Options*>(options.get()) == nullptr)
    fail("a parameter group has the options of another kind of optimizer");
  require_in_range(*options);
  Optimizer::add_param_group(group);
  param_groups_.back().set_options(std::move(options));
}

template <typename Options>
at::Tensor OwnOptimizer<Options>::step(LossClosure closure) {
  at::Tensor loss;
  if (closure) {
    const at::AutoGradMode with_gradients(true);
    loss = closure();
  }
  const at::NoGradGuard no_gradients;
  for (const auto& group : param_groups_)
    std::ranges::for_each(group.params(), require_dense_gradient);
  std::unordered_set<void*> seen;
  for (auto& group : param_groups_) {
    begin_step(group.options());
    for (const at::Tensor& weight : group.params()) {
      if (weight.grad().defined() && seen.insert(identity(weight)).second)
        step_weight<Options>(*this, group.options(), weight);
    }
  }
  return loss;
}

template <typename Options>
void OwnOptimizer<Options>::save(torch::serialize::OutputArchive& archive) const {
  torch::optim::serialize<OwnState, Options>(archive, *this);
}

template <typename Options>
void OwnOptimizer<Options>::load(torch::serialize::InputArchive& archive) {
  torch::optim::serialize<OwnState, Options>(archive, *this);
}

template class OwnOptimizer<MuonOptions>;
template class OwnOptimizer<AdamWScheduleFreeOptions>;
template class OwnOptimizer<SGDScheduleFreeOptions>;
template class OwnOptimizer<LomoOptions>;
template class OwnOptimizer<AdaLomoOptions>;

}  // namespace accel::detail
