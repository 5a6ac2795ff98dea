#include "parallel/repeated_weights.hpp"

#include <ATen/Functions.h>

#include <algorithm>
#include <cmath>

#include "base/report.hpp"
#include "comm/operations.hpp"
#include "parallel/data/bucket.hpp"
#include "parallel/data/sparse_gradients.hpp"
#include "torch_internals/interception.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

GradientKind kind_of_gradient(const Weight* weight) {
  const at::Tensor& gradient =
      weight->local().grad().defined() ? weight->local().grad() : weight->tensor().grad();
  if (!gradient.defined()) return GradientKind::None;
  return gradient.is_sparse() ? GradientKind::Sparse : GradientKind::Dense;
}

// Calls `visit` with each group of stages that this rank is in, and the weights that they share.
void for_each_tie(WeightStore& store,
                  c10::function_ref<void(Communicator&, const WeightList&)> visit) {
  for (const auto& [stages, ranks] : store.tied_stages()) {
    WeightList tied;
    for (auto* const weight : store.all()) {
      if (weight->layout().stages == stages) tied.push_back(weight);
    }
    if (ranks && !tied.empty()) visit(*ranks, tied);
  }
}

// Gives a weight zeros where it has no gradient, or a sparse one, but another stage has more.
void fill_tied_gradients(Communicator& ranks, const WeightList& tied) {
  ranks.require_same(fmt::format("backward(), with {} weights tied across stages", tied.size()));
  const auto kinds = agree_on_gradient_kinds(ranks, tied);
  for (size_t index = 0; index < tied.size(); ++index) {
    if (kinds[index] == kind_of_gradient(tied[index])) continue;
    const at::Tensor& tensor = tied[index]->tensor();
    if (kinds[index] == GradientKind::Sparse) {
      tensor.mutable_grad() = sparse_zeros_like(tensor);
    } else {
      const auto dense =
          at::empty_strided(tensor.sizes(), tensor.strides(), tensor.options()).zero_();
      if (tensor.grad().defined()) dense.add_(tensor.grad().detach());
      tensor.mutable_grad() = dense;
    }
    tied[index]->set_has_new_gradient(true);
  }
}

void average_gradients(Communicator& ranks, const WeightList& weights) {
  std::vector<at::Tensor> dense;
  WeightList sparse;
  std::string sparse_shapes;
  int64_t elements = 0;
  for (Weight* weight : weights) {
    const at::Tensor& gradient = weight->local().grad();
    if (!gradient.defined()) continue;
    if (gradient.is_sparse()) {
      sparse_shapes += ", and a sparse " + describe(sparse.emplace_back(weight)->local());
    } else {
      elements += dense.emplace_back(gradient).numel();
    }
  }
  ranks.require_same(
      fmt::format("backward(), with {} gradients of replicated or tied weights and {} elements{}",
                  dense.size(), elements, sparse_shapes),
      "The ranks that divide a model must train the same weights.");
  average_in_place(ranks, dense);
  for (Weight* weight : sparse)
    BucketSlot::of(*weight).set_sparse_mean(average_sparse(ranks, weight->local().grad()));
}

}  // namespace

std::vector<GradientKind> agree_on_gradient_kinds(Communicator& ranks, const WeightList& weights) {
  std::vector<GradientKind> kinds(weights.size());
  std::ranges::transform(weights, kinds.begin(), kind_of_gradient);
  if (!kinds.empty())
    ranks.all_reduce(at::from_blob(kinds.data(), {std::ssize(kinds)}, at::kByte), ReduceOp::Max);
  return kinds;
}

void add_stage_gradients(WeightStore& store, const std::function<void()>& work) {
  const auto scale_tied = [&](double power) {
    for_each_tie(store, [&](const Communicator& ranks, const WeightList& tied) {
      for (const Weight* weight : tied) weight->scale_gradient(std::pow(ranks.size(), power));
    });
  };
  scale_tied(-1);
  work();
  scale_tied(1);
  for_each_tie(store, fill_tied_gradients);
}

void average_repeated_gradients(WeightStore& store) {
  if (Communicator& ranks = *store.job().groups.tensor; ranks.size() > 1) {
    WeightList uncut = store.all();
    std::erase_if(uncut, [](const Weight* weight) { return weight->layout().cut.has_value(); });
    average_gradients(ranks, uncut);
  }
  if (Communicator& ranks = *store.job().groups.context; ranks.size() > 1)
    average_gradients(ranks, store.all());
  for_each_tie(store, average_gradients);
}

void average_at_once(const Groups& groups, Weight& weight) {
  const WithoutInterceptors unseen;
  for (const auto& ranks :
       {groups.gradient, groups.context, weight.layout().cut ? nullptr : groups.tensor}) {
    if (!ranks || ranks->size() == 1) continue;
    ranks->require_same(
        fmt::format("lomo_backward(), with the gradient of {}", weight.name()),
        "All ranks must use the same weights. If they cannot, call backward() and step().");
    if (!weight.tensor().grad().is_sparse()) average_in_place(*ranks, {weight.tensor().grad()});
  }
}

}  // namespace accel::detail
