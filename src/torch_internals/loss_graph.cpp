#include "torch_internals/loss_graph.hpp"

#include <torch/csrc/autograd/generated/Functions.h>

#include "torch_internals/autograd.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

using NodePointer = decltype(torch::autograd::Edge::function);

// Follows first inputs through nodes whose names start with these. Null if the graph differs.
NodePointer descend(NodePointer node, std::initializer_list<std::string_view> names) {
  for (const std::string_view name : names) {
    if (!node || !node->name().starts_with(name)) return nullptr;
    node = node->next_edge(0).function;
  }
  return node;
}

// With label smoothing, cross_entropy returns a * nll_loss + b * (sum of all classes / count).
NodePointer without_smoothing(const NodePointer& node) {
  if (dynamic_cast<torch::autograd::generated::AddBackward0*>(node.get()) == nullptr) return node;
  const bool is_smoothed =
      descend(node->next_edge(1).function, {"MulBackward", "DivBackward", "SumBackward",
                                            "MaskedFillBackward", "NegBackward"}) != nullptr;
  return is_smoothed ? descend(node, {"AddBackward", "MulBackward"}) : node;
}

template <typename Kind>
std::optional<TargetCount> count_in(const NodePointer& node) {
  const auto* loss = dynamic_cast<const Kind*>(node.get());
  if (loss == nullptr || loss->reduction != at::Reduction::Mean) return std::nullopt;
  const at::Tensor total = loss->total_weight_.unpack(node);
  const at::Tensor targets = loss->target_.unpack();
  const bool has_class_weights = loss->weight_.unpack().defined();
  // The saved total has the loss's dtype, in which a large count may be rounded.
  const at::Tensor count =
      has_class_weights ? total : targets.ne(loss->ignore_index.expect_int()).sum();
  const auto value = count.item<double>();
  return TargetCount{
      .count = value,
      .is_partial = has_class_weights || value != static_cast<double>(targets.numel())};
}

}  // namespace

std::optional<TargetCount> count_targets(const at::Tensor& loss) {
  namespace nodes = torch::autograd::generated;
  const NodePointer node = without_smoothing(loss.grad_fn());
  const auto flat = count_in<nodes::NllLossBackward0>(node);
  return flat ? flat : count_in<nodes::NllLoss2DBackward0>(node);
}

bool reaches_any(const at::Tensor& loss, const std::unordered_set<void*>& leaves) {
  return has_leaf(loss, [&](const at::Tensor& leaf) { return leaves.contains(identity(leaf)); });
}

}  // namespace accel::detail
