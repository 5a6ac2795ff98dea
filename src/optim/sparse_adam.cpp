#include <accel/sparse_adam.hpp>

#include <ATen/Functions.h>
#include <torch/optim/serialize.h>

#include <cmath>

#include "base/report.hpp"
#include "torch_internals/tensors.hpp"

namespace accel {

using detail::SparseAdamParamState;

namespace {

using detail::describe;
using detail::fail;

void require_valid(const SparseAdamOptions& options) {
  if (!(options.lr() > 0)) fail("SparseAdam needs a positive lr, not {}", options.lr());
  if (!(options.eps() > 0)) fail("SparseAdam needs a positive eps, not {}", options.eps());
  for (const double beta : {std::get<0>(options.betas()), std::get<1>(options.betas())}) {
    if (!(beta >= 0) || beta >= 1) fail("SparseAdam needs betas in [0, 1), not {}", beta);
  }
}

void require_sparse_gradient(const at::Tensor& weight) {
  if (!weight.grad().defined() || weight.grad().is_sparse()) return;
  fail(
      "SparseAdam needs sparse gradients, but that of a {} weight is dense. Give it only the "
      "weights of Embedding or EmbeddingBag modules that have sparse(true) and are not tied to a "
      "dense layer, and give the others to Adam. Under sharding, only the weight of such a module "
      "keeps a sparse gradient.",
      describe(weight));
}

// The operations and their order are those of torch.optim._functional.sparse_adam.
void update_rows(const at::Tensor& weight, const SparseAdamOptions& options,
                 const SparseAdamParamState& state) {
  const at::Tensor gradient = (options.maximize() ? -weight.grad() : weight.grad()).coalesce();
  const at::Tensor values = gradient._values();
  if (values.numel() == 0) return;
  const auto add_rows = [&](const at::Tensor& target, const at::Tensor& rows) {
    target.add_(at::_sparse_coo_tensor_unsafe(gradient._indices(), rows, gradient.sizes(),
                                              gradient.options(), /*is_coalesced=*/true));
  };
  const auto advance = [&](const at::Tensor& moment, const at::Tensor& sample, double beta) {
    const at::Tensor old = moment.sparse_mask(gradient)._values();
    const at::Tensor change = sample.sub(old).mul_(1 - beta);
    add_rows(moment, change);
    return change.add_(old);
  };
  const auto [beta1, beta2] = options.betas();
  const at::Tensor mean = advance(state.exp_avg(), values, beta1);
  const at::Tensor square = advance(state.exp_avg_sq(), values.pow(2), beta2);
  const auto step = static_cast<double>(state.step());
  const double step_size =
      options.lr() * std::sqrt(1 - std::pow(beta2, step)) / (1 - std::pow(beta1, step));
  add_rows(weight, mean.div_(square.sqrt_().add_(options.eps())).mul_(-step_size));
}

}  // namespace

void SparseAdamOptions::serialize(torch::serialize::OutputArchive& archive) const {
  archive.write("lr", lr());
  archive.write("betas", betas());
  archive.write("eps", eps());
  archive.write("maximize", maximize());
}

void SparseAdamOptions::serialize(torch::serialize::InputArchive& archive) {
  const auto read = [&](const char* name) {
    c10::IValue value;
    archive.read(name, value);
    return value;
  };
  lr(read("lr").toDouble());
  betas(read("betas").to<Betas>());
  eps(read("eps").toDouble());
  maximize(read("maximize").toBool());
}

void SparseAdamParamState::serialize(torch::serialize::OutputArchive& archive) const {
  archive.write("step", c10::IValue(step()));
  archive.write("exp_avg", exp_avg(), /*is_buffer=*/true);
  archive.write("exp_avg_sq", exp_avg_sq(), /*is_buffer=*/true);
}

void SparseAdamParamState::serialize(torch::serialize::InputArchive& archive) {
  c10::IValue count;
  archive.read("step", count);
  step(count.toInt());
  archive.read("exp_avg", exp_avg(), /*is_buffer=*/true);
  archive.read("exp_avg_sq", exp_avg_sq(), /*is_buffer=*/true);
}

SparseAdam::SparseAdam(const std::vector<torch::optim::OptimizerParamGroup>& param_groups,
                       const SparseAdamOptions& defaults)
    : Optimizer(std::vector<torch::optim::OptimizerParamGroup>(),
                std::make_unique<SparseAdamOptions>(defaults)) {
  require_valid(defaults);
  for (const auto& group : param_groups) add_param_group(group);
}

void SparseAdam::add_param_group(const torch::optim::OptimizerParamGroup& group) {
  for (const at::Tensor& weight : group.params()) {
    if (weight.layout() == at::kStrided && !weight.is_complex()) continue;
    fail("SparseAdam needs dense, real weights, but was given a {} {}", c10::str(weight.layout()),
         describe(weight));
  }
  const auto& options = group.has_options() ? group.options() : defaults();
  if (dynamic_cast<const SparseAdamOptions*>(&options) == nullptr)
    fail("a parameter group of SparseAdam needs SparseAdamOptions");
  Optimizer::add_param_group(group);
  param_groups_.back().set_options(options.clone());
}

at::Tensor SparseAdam::step(LossClosure closure) {
  at::Tensor loss;
  if (closure) {
    const at::AutoGradMode with_gradients(true);
    loss = closure();
  }
  const at::NoGradGuard no_gradients;
  for (const auto& group : param_groups_) {
    for (const at::Tensor& weight : group.params()) require_sparse_gradient(weight);
  }
  for (const auto& group : param_groups_) {
    for (const at::Tensor& weight : group.params()) {
      if (!weight.grad().defined()) continue;
      auto& entry = state_[detail::identity(weight)];
      if (!entry) {
        auto fresh = std::make_unique<SparseAdamParamState>();
        fresh->exp_avg(at::zeros_like(weight)).exp_avg_sq(at::zeros_like(weight));
        entry = std::move(fresh);
      }
      auto& state = dynamic_cast<SparseAdamParamState&>(*entry);
      ++state.step();
      update_rows(weight, dynamic_cast<const SparseAdamOptions&>(group.options()), state);
    }
  }
  return loss;
}

void SparseAdam::save(torch::serialize::OutputArchive& archive) const {
  torch::optim::serialize<SparseAdamParamState, SparseAdamOptions>(archive, *this);
}

void SparseAdam::load(torch::serialize::InputArchive& archive) {
  torch::optim::serialize<SparseAdamParamState, SparseAdamOptions>(archive, *this);
}

}  // namespace accel
