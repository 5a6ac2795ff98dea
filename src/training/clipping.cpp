#include "training/clipping.hpp"

#include <ATen/Functions.h>

#include <unordered_set>

#include "torch_internals/kernels.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

at::Tensor norm_of_norms(std::vector<at::Tensor> norms, double order, c10::Device device) {
  for (at::Tensor& norm : norms) norm = norm.to(device);
  return at::linalg_vector_norm(at::stack(norms), order);
}

at::Tensor norm_of(const std::vector<at::Tensor>& gradients, double order, c10::Device device) {
  if (gradients.empty()) return at::zeros({}, at::device(device));
  // The norm of 16-bit gradients can overflow their dtype.
  std::vector<at::Tensor> wide;
  wide.reserve(gradients.size());
  for (const auto& gradient : gradients) {
    wide.push_back(gradient.element_size() == 2 ? gradient.to(at::kFloat) : gradient);
  }
  return norm_of_norms(norm_each(wide, order), order, wide[0].device()).to(device);
}

}  // namespace

std::vector<at::Tensor> gradients_of(const std::vector<at::Tensor>& weights) {
  std::vector<at::Tensor> gradients;
  std::unordered_set<void*> seen;
  for (const at::Tensor& weight : weights) {
    if (!weight.grad().defined() || !seen.insert(identity(weight)).second) continue;
    at::Tensor& gradient = weight.mutable_grad();
    if (gradient.is_sparse()) gradient = gradient.coalesce();
    const auto values = gradient.is_sparse() ? gradient.detach().values() : gradient.detach();
    if (values.numel() > 0) gradients.push_back(values);
  }
  return gradients;
}

GradientSet::GradientSet(DataParallel& engine, const std::vector<at::Tensor>& weights)
    : engine_(engine), weights_(weights) {
  const auto hidden = engine.hide_placeholders();
  whole_ = gradients_of(weights);
  if (engine.sharding() == nullptr) return;
  std::vector<at::Tensor> shards;
  for (const Parameter* parameter : engine.parameters_of(weights)) {
    if (!parameter->sharded) continue;
    shards.push_back(parameter->weight);
    shard_dtype_ = c10::promoteTypes(shard_dtype_.value_or(at::kFloat),
                                     c10::toRealValueType(parameter->weight.scalar_type()));
  }
  shards_ = gradients_of(shards);
}

at::Tensor GradientSet::local_norm(double order) const {
  const c10::Device device = engine_.device();
  return norm_of_norms({norm_of(whole_, order, device), norm_of(shards_, order, device)}, order,
                       device);
}

at::Tensor GradientSet::norm(double order) const {
  const ModelParallel* divided = engine_.model_parallel();
  if (divided == nullptr) return undivided_norm(order);
  std::vector<at::Tensor> counted;
  auto dtype = at::kFloat;
  for (const at::Tensor& weight : weights_) {
    dtype = c10::promoteTypes(dtype, c10::toRealValueType(weight.scalar_type()));
    if (divided->counts(weight)) counted.push_back(weight);
  }
  const auto own = GradientSet(engine_, counted).undivided_norm(order).to(dtype);
  divided->ranks().require_same(
      fmt::format("clip_grad_norm_(), of order {}, over {} weights", order, weights_.size()));
  const auto all = at::empty({divided->ranks().size()}, own.options());
  divided->ranks().all_gather(all, own);
  return at::linalg_vector_norm(all, order);
}

at::Tensor GradientSet::undivided_norm(double order) const {
  const c10::Device device = engine_.device();
  if (!shard_dtype_) return norm_of(whole_, order, device);
  engine_.ranks().require_same(fmt::format("clip_grad_norm_(), of order {}", order));
  Communicator& ranks = engine_.sharding()->group().exchange.ranks();
  const auto own = norm_of(shards_, order, device).to(*shard_dtype_);
  const auto all = at::empty({ranks.size()}, own.options());
  ranks.all_gather(all, own);
  return norm_of_norms({norm_of(whole_, order, device), at::linalg_vector_norm(all, order)}, order,
                       device);
}

void GradientSet::clip_to_norm(const at::Tensor& norm, double limit) const {
  constexpr double epsilon = 1e-6;  // As in LibTorch.
  const auto factor = (norm + epsilon).reciprocal_().mul_(limit).clamp_max_(1);
  // On the CPU, reading the factor costs nothing and usually saves a pass over all gradients.
  if (factor.is_cpu() && factor.item<double>() == 1) return;
  multiply_each(whole_, factor);
  multiply_each(shards_, factor);
}

void GradientSet::clip_to_value(double limit) const {
  for (const auto* gradients : {&whole_, &shards_}) {
    for (const auto& gradient : *gradients) gradient.clamp_(-limit, limit);
  }
}

}  // namespace accel::detail
