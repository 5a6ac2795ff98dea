#include "torch_internals/split_backward.hpp"

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>

#include <algorithm>
#include <unordered_map>

namespace accel::detail {

struct LateWeightGradients::Product {
  decltype(torch::autograd::Edge::function) node;
  /// The node's edges, of which only the weight's is valid.
  torch::autograd::edge_list edges;
  torch::autograd::variable_list gradients{};
};

namespace {

using GradientNode = torch::autograd::Node;
using UseCounts = std::unordered_map<const GradientNode*, int>;

bool is_product_node(const GradientNode& node) {
  const std::string name = node.name();
  return name == "MmBackward0" || name == "AddmmBackward0" || name == "ConvolutionBackward0" ||
         name.find("ProductKernel") != std::string::npos;
}

// Whether only views and casts, which nothing else uses, lie between this node and a matrix.
bool leads_to_own_weight(const GradientNode* node, const UseCounts& uses) {
  for (; node != nullptr && uses.at(node) == 1; node = node->next_edge(0).function.get()) {
    if (const auto* leaf = dynamic_cast<const torch::autograd::AccumulateGrad*>(node))
      return leaf->variable.dim() > 1;
    const std::string name = node->name();
    if (name != "TBackward0" && name != "ToCopyBackward0" && name != "TransposeBackward0") break;
  }
  return false;
}

}  // namespace

LateWeightGradients::LateWeightGradients(std::span<const at::Tensor> outputs,
                                         std::span<const at::Tensor> inputs) {
  using torch::autograd::variable_list;
  using torch::autograd::impl::gradient_edge;
  std::vector<decltype(Product::node)> nodes;
  UseCounts uses;
  const auto visit = [&](const torch::autograd::Edge& edge) {
    if (edge.is_valid() && uses[edge.function.get()]++ == 0) nodes.push_back(edge.function);
  };
  for (const auto tensors : {outputs, inputs}) {
    for (const at::Tensor& tensor : tensors) visit(gradient_edge(tensor));
  }
  // NOLINTNEXTLINE(*-loop-convert): the list grows.
  for (size_t index = 0; index < nodes.size(); ++index)
    std::ranges::for_each(nodes[index]->next_edges(), visit);

  for (const auto& node : nodes) {
    if (node->next_edges().empty()) continue;
    std::shared_ptr<Product> product;
    for (size_t index = 0; index < node->num_outputs() && is_product_node(*node); ++index) {
      torch::autograd::Edge& edge = node->next_edges()[index];
      if (!leads_to_own_weight(edge.function.get(), uses)) continue;
      if (!product) {
        product = products_.emplace_back(std::make_shared<Product>(
            Product{.node = node, .edges = torch::autograd::edge_list(node->num_outputs())}));
      }
      // A node computes no gradient for an edge that it lacks.
      std::swap(product->edges[index], edge);
    }
    node->add_post_hook(std::make_unique<torch::autograd::utils::LambdaPostHook>(
        [own = node.get(), late = std::weak_ptr(product)](const variable_list& made,
                                                          const variable_list& given) {
          const auto waiting = late.lock();
          waiting ? static_cast<void>(waiting->gradients = given) : own->release_variables();
          return made;
        }));
  }
}

void LateWeightGradients::run() {
  for (auto& held : std::exchange(products_, {})) {
    const auto product = std::move(held);
    if (product->gradients.empty()) continue;
    GradientNode& node = *product->node;
    node.next_edges() = product->edges;
    auto made = [&] {
      const at::NoGradGuard as_in_backward;
      return node(std::move(product->gradients));
    }();
    node.release_variables();
    for (size_t index = 0; index < made.size(); ++index) {
      if (!product->edges[index].is_valid() || !made[index].defined()) continue;
      torch::autograd::Engine::get_default_engine().execute(
          {product->edges[index]}, {std::move(made[index])}, /*keep_graph=*/false,
          /*create_graph=*/false, /*accumulate_grad=*/true);
    }
  }
}

}  // namespace accel::detail
