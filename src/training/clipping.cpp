#include "training/clipping.hpp"

#include <ATen/Functions.h>

#include <map>
#include <unordered_set>

#include "torch_internals/kernels.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

at::Tensor norm_of(const std::vector<at::Tensor>& gradients, double order, c10::Device device) {
  if (gradients.empty()) return at::zeros({}, at::device(device));
  // The norm of 16-bit gradients can overflow their dtype.
  std::vector<at::Tensor> wide;
  wide.reserve(gradients.size());
  for (const auto& gradient : gradients) {
    wide.push_back(gradient.element_size() == 2 ? gradient.to(at::kFloat) : gradient);
  }
  auto norms = norm_each(wide, order);
  for (at::Tensor& norm : norms) norm = norm.to(device);
  return at::linalg_vector_norm(at::stack(norms), order);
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

GradientSet::GradientSet(const WeightStore& store, const std::vector<at::Tensor>& tensors)
    : store_(store), weights_(tensors.size()) {
  const auto hidden = store.hide_placeholders();
  const Layout repeated_everywhere(at::empty({0}), store.job().state.mesh);
  std::vector<at::Tensor> held;
  std::vector<at::Tensor> first;
  for (const at::Tensor& tensor : tensors) {
    const Weight* weight = store.find(tensor);
    const Layout& layout = weight != nullptr ? weight->layout() : repeated_everywhere;
    is_partial_ = is_partial_ || layout.is_partial();
    dtype_ = c10::promoteTypes(dtype_, c10::toRealValueType(tensor.scalar_type()));
    // Inside a window, a sharded weight may also have a gradient that is not reduce-scattered yet.
    held.push_back(tensor);
    held.push_back(weight != nullptr ? weight->local() : tensor);
    if (layout.is_first_copy()) first.push_back(held.back());
  }
  gradients_ = gradients_of(held);
  if (is_partial_) first_copies_ = gradients_of(first);
}

at::Tensor GradientSet::local_norm(double order) const {
  return norm_of(gradients_, order, store_.job().state.device);
}

at::Tensor GradientSet::norm(double order) const {
  if (!is_partial_) return local_norm(order);
  Communicator& ranks = *store_.job().world;
  // These come first, since a rank that runs out of memory must not have agreed to a collective.
  const auto own = norm_of(first_copies_, order, store_.job().state.device).to(dtype_);
  const auto all = at::empty({ranks.size()}, own.options());
  ranks.require_same(
      fmt::format("clip_grad_norm_(), of order {}, over {} weights", order, weights_));
  ranks.all_gather(all, own);
  return at::linalg_vector_norm(all, order);
}

void GradientSet::clip_to_norm(const at::Tensor& norm, double limit) const {
  constexpr double epsilon = 1e-6;  // As in LibTorch.
  const auto factor = (norm + epsilon).reciprocal_().mul_(limit).clamp_max_(1);
  // On the CPU, reading the factor costs nothing and usually saves a pass over all gradients.
  if (factor.is_cpu() && factor.item<double>() == 1) return;
  // Offloaded shards are on another device than the rest.
  std::map<c10::DeviceType, std::vector<at::Tensor>> by_device;
  for (const at::Tensor& gradient : gradients_)
    by_device[gradient.device().type()].push_back(gradient);
  for (const auto& [device, gradients] : by_device) multiply_each(gradients, factor);
}

void GradientSet::clip_to_value(double limit) const {
  // A rank may still be reading the others' shards.
  if (store_.sharding() != nullptr) store_.sharding()->group().finish_writing("reading gradients");
  for (const auto& gradient : gradients_) gradient.clamp_(-limit, limit);
}

}  // namespace accel::detail
