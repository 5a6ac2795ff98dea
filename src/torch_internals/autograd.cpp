#include "torch_internals/autograd.hpp"

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/saved_variable_hooks.h>

#include <algorithm>
#include <unordered_set>

#include "base/report.hpp"
#include "torch_internals/interception.hpp"

namespace accel::detail {
namespace {

using torch::autograd::Engine;

thread_local SavedTensorScope* newest = nullptr;

struct Hooks final : torch::autograd::SavedVariableHooks {
  void call_pack_hook(const at::Tensor& tensor) override {
    unpack = SavedTensorScope::save(tensor);
  }
  at::Tensor call_unpack_hook() override { return unpack(); }

  SavedTensorScope::Unpack unpack;
};

// Only the engine is asked for hooks, and LibTorch's own never has any.
struct EngineWithHooks final : Engine {
  std::unique_ptr<torch::autograd::SavedVariableHooks> get_default_saved_variable_hooks() override {
    return newest != nullptr ? std::make_unique<Hooks>() : nullptr;
  }

  // LibTorch starts the threads for devices once per process, so a second engine would have none.
  torch::autograd::variable_list execute(const torch::autograd::edge_list& roots,
                                         const torch::autograd::variable_list& inputs,
                                         bool keep_graph, bool create_graph, bool accumulate_grad,
                                         const torch::autograd::edge_list& outputs) override {
    return get_base_engine().execute(roots, inputs, keep_graph, create_graph, accumulate_grad,
                                     outputs);
  }

  static Engine& instance() {
    static auto* const engine = new EngineWithHooks;  // Its threads may outlive static objects.
    return *engine;
  }
};

void install_engine() {
  const Engine* current = &Engine::get_default_engine();
  if (current == &Engine::get_base_engine()) {
    torch::autograd::set_default_engine_stub(EngineWithHooks::instance);
  } else if (current != &EngineWithHooks::instance()) {
    fail(
        "checkpoint() cannot recompute in a process where Python's torch, or another library, has "
        "replaced autograd's engine. Set activation_checkpointing to false.");
  }
}

// Visits the first edge that leads to each node.
void walk_graph(const at::Tensor& loss,
                c10::function_ref<void(const torch::autograd::Edge&)> visit) {
  if (!loss.grad_fn()) return;
  torch::autograd::edge_list pending{torch::autograd::impl::gradient_edge(loss)};
  std::unordered_set<const void*> seen;
  while (!pending.empty()) {
    const torch::autograd::Edge edge = std::move(pending.back());
    pending.pop_back();
    if (!edge.is_valid() || !seen.insert(edge.function.get()).second) continue;
    visit(edge);
    const auto& next = edge.function->next_edges();
    pending.insert(pending.end(), next.begin(), next.end());
  }
}

bool is_backward_of(const torch::autograd::Node& node,
                    std::initializer_list<std::string_view> operators) {
  const std::string name = node.name();
  return std::ranges::count(operators, std::string_view(name).substr(0, name.find("Backward"))) > 0;
}

bool is_product(const torch::autograd::Node& node) {
  return is_backward_of(node, {"Addmm", "Mm", "Bmm", "Convolution", "MkldnnRnnLayer", "CudnnRnn"});
}

// The nodes from `root` on, up to and with the first on each path that `is_end` accepts.
std::vector<const torch::autograd::Node*> nodes_up_to(
    const torch::autograd::Node* root,
    c10::function_ref<bool(const torch::autograd::Node*)> is_end) {
  if (root == nullptr) return {};
  std::vector nodes{root};
  std::unordered_set<const void*> seen{nullptr, root};
  for (size_t index = 0; index < nodes.size(); ++index) {
    if (is_end(nodes[index])) continue;
    for (const auto& edge : nodes[index]->next_edges()) {
      if (seen.insert(edge.function.get()).second) nodes.push_back(edge.function.get());
    }
  }
  return nodes;
}

// Undefined if more than views and casts lie between.
at::Tensor leaf_behind(const torch::autograd::Node* node) {
  while (node != nullptr &&
         (is_backward_of(*node, {"T", "Transpose", "Permute", "View", "UnsafeView", "Expand",
                                 "Slice", "Split", "Unsqueeze", "ReshapeAlias", "ToCopy"}) ||
          node->name().find("RoundedWeight") != std::string::npos)) {
    node = node->next_edge(0).function.get();
  }
  const auto* accumulator = dynamic_cast<const torch::autograd::AccumulateGrad*>(node);
  return accumulator != nullptr ? accumulator->variable : at::Tensor();
}

}  // namespace

SavedTensorScope::SavedTensorScope(Pack pack) : pack_(std::move(pack)), outer_(newest) {
  install_engine();
  newest = this;
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
}

SavedTensorScope::~SavedTensorScope() {
  newest = outer_;
  c10::AutogradState::get_tls_state().set_multithreading_enabled(was_multithreaded_);
}

SavedTensorScope::Unpack SavedTensorScope::save(const at::Tensor& tensor) {
  // With its history, a saved output would keep alive the node that holds it.
  at::Tensor data = tensor.tensor_data();
  if (newest == nullptr) return [data = std::move(data)] { return data; };
  const WithoutInterceptors unseen;
  return newest->pack_(data);
}

bool has_node(const at::Tensor& loss, std::string_view name) {
  bool is_found = false;
  walk_graph(loss, [&](const torch::autograd::Edge& edge) {
    is_found = is_found || edge.function->name().find(name) != std::string::npos;
  });
  return is_found;
}

bool has_rows_only_from(const at::Tensor& loss, std::string_view name) {
  const auto is_named = [&](const torch::autograd::Node* node) {
    return node->name().find(name) != std::string::npos;
  };
  const auto has_other_rows = [&](const torch::autograd::Node* node) {
    return (is_product(*node) || is_backward_of(*node, {"Embedding", "EmbeddingBag"})) &&
           std::ranges::none_of(nodes_up_to(node, is_named), is_named);
  };
  const auto nodes = nodes_up_to(loss.grad_fn().get(), is_named);
  return std::ranges::any_of(nodes, is_named) && std::ranges::none_of(nodes, has_other_rows);
}

void backward_from_nodes(const at::Tensor& loss, std::string_view name, bool retain_graph) {
  torch::autograd::edge_list roots;
  torch::autograd::variable_list gradients;
  walk_graph(loss, [&](const torch::autograd::Edge& edge) {
    if (edge.function->name().find(name) == std::string::npos) return;
    roots.push_back(edge);
    gradients.push_back(edge.function->input_metadata(edge.input_nr).zeros_like());
  });
  if (roots.empty()) return;
  Engine::get_default_engine().execute(roots, gradients, retain_graph, /*create_graph=*/false,
                                       /*accumulate_grad=*/true);
}

void for_each_product_of_leaf(const at::Tensor& loss,
                              c10::function_ref<void(const at::Tensor&, at::ScalarType)> visit) {
  walk_graph(loss, [&](const torch::autograd::Edge& edge) {
    const torch::autograd::Node& node = *edge.function;
    if (!is_product(node)) return;
    std::vector<at::Tensor> leaves;
    for (const auto& next : node.next_edges()) leaves.push_back(leaf_behind(next.function.get()));
    if (leaves.size() == 2 && leaves[0].is_same(leaves[1])) return;
    for (const at::Tensor& leaf : leaves) {
      if (leaf.defined()) visit(leaf, node.input_metadata(0).dtype().toScalarType());
    }
  });
}

}  // namespace accel::detail
