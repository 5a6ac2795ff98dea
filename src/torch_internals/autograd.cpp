#include "torch_internals/autograd.hpp"

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/saved_variable_hooks.h>

#include <algorithm>
#include <unordered_set>

#include "base/report.hpp"
#include "torch_internals/interception.hpp"
#include "torch_internals/placeholder.hpp"

namespace accel::detail {
namespace {

using torch::autograd::Edge;
using torch::autograd::Engine;

thread_local SavedTensorScope* newest = nullptr;
thread_local const AroundBackward::Around* around_backward = nullptr;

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
    torch::autograd::variable_list results;
    const auto run = [&] {
      auto wanted = outputs;
      if (around_backward != nullptr)
        std::ranges::transform(wanted, wanted.begin(), Placeholder::behind);
      results = get_base_engine().execute(roots, inputs, keep_graph, create_graph, accumulate_grad,
                                          wanted);
    };
    around_backward != nullptr ? (*around_backward)(run) : run();
    return results;
  }

  static Engine& instance() {
    static auto* const engine = new EngineWithHooks;  // Its threads may outlive static objects.
    return *engine;
  }
};

void install_engine() {
  if (!can_replace_engine()) {
    fail(
        "accel cannot recompute or trace a model in a process where Python's torch, or another "
        "library, has replaced autograd's engine. Set activation_checkpointing to false, and "
        "split only an ExportedModel.");
  }
  torch::autograd::set_default_engine_stub(EngineWithHooks::instance);
}

enum class Walk : std::uint8_t { Descend, Prune, Stop };

// Visits the first edge that leads to each node from `root` on. Returns whether `visit` stopped it.
bool walk_graph(const Edge& root, c10::function_ref<Walk(const Edge&)> visit) {
  std::vector pending{&root};
  std::unordered_set<const void*> seen{nullptr};
  while (!pending.empty()) {
    const Edge& edge = *pending.back();
    pending.pop_back();
    if (!seen.insert(edge.function.get()).second) continue;
    const Walk next = visit(edge);
    if (next == Walk::Stop) return true;
    if (next == Walk::Prune) continue;
    for (const Edge& input : edge.function->next_edges()) pending.push_back(&input);
  }
  return false;
}

Edge root_of(const at::Tensor& loss) {
  return {loss.grad_fn(), static_cast<uint32_t>(loss.output_nr())};
}

bool is_named(const Edge& edge, std::string_view name) {
  return edge.function->name().find(name) != std::string::npos;
}

bool leads_to(const Edge& root, std::string_view name) {
  return walk_graph(
      root, [&](const Edge& edge) { return is_named(edge, name) ? Walk::Stop : Walk::Descend; });
}

bool is_backward_of(const torch::autograd::Node& node,
                    std::initializer_list<std::string_view> operators) {
  const std::string name = node.name();
  return std::ranges::count(operators, std::string_view(name).substr(0, name.find("Backward"))) > 0;
}

bool is_product(const torch::autograd::Node& node) {
  return is_backward_of(node, {"Addmm", "Mm", "Bmm", "Convolution", "MkldnnRnnLayer", "CudnnRnn"});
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

bool can_replace_engine() {
  const Engine* current = &Engine::get_default_engine();
  return current == &Engine::get_base_engine() || current == &EngineWithHooks::instance();
}

SavedTensorScope::SavedTensorScope(Pack pack) : pack_(std::move(pack)), outer_(newest) {
  install_engine();
  newest = this;
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
}

SavedTensorScope::~SavedTensorScope() {
  newest = outer_;
  c10::AutogradState::get_tls_state().set_multithreading_enabled(was_multithreaded_);
}

bool SavedTensorScope::is_active() { return newest != nullptr; }

SavedTensorScope::Unpack SavedTensorScope::save(const at::Tensor& tensor) {
  // With its history, a saved output would keep alive the node that holds it.
  at::Tensor data = tensor.tensor_data();
  if (newest == nullptr) return [data = std::move(data)] { return data; };
  const WithoutInterceptors unseen;
  return newest->pack_(data);
}

AroundBackward::AroundBackward(Around around)
    : around_(std::move(around)), outer_(around_backward) {
  install_engine();
  around_backward = &around_;
}

AroundBackward::~AroundBackward() { around_backward = outer_; }

int current_backward() { return torch::autograd::get_current_graph_task_id(); }

bool is_in_backward() { return current_backward() != -1; }

bool is_in_programs_function() {
  const auto node = torch::autograd::get_current_node();
  const std::string name = node ? node->name() : "";
  return name.find("CppNode") != std::string::npos &&
         name.find("accel::detail") == std::string::npos;
}

bool has_node(const at::Tensor& loss, std::string_view name) {
  return leads_to(root_of(loss), name);
}

bool has_leaf(const at::Tensor& loss, c10::function_ref<bool(const at::Tensor&)> matches) {
  return walk_graph(root_of(loss), [&](const Edge& edge) {
    const auto* leaf = dynamic_cast<const torch::autograd::AccumulateGrad*>(edge.function.get());
    return leaf != nullptr && matches(leaf->variable) ? Walk::Stop : Walk::Descend;
  });
}

bool has_rows_only_from(const at::Tensor& loss, std::string_view name) {
  const auto find_other_rows = [&](const Edge& edge) {
    if (is_named(edge, name)) return Walk::Prune;
    const bool makes_rows = is_product(*edge.function) || is_named(edge, "ProductKernelNode") ||
                            is_backward_of(*edge.function, {"Embedding", "EmbeddingBag"});
    return makes_rows && !leads_to(edge, name) ? Walk::Stop : Walk::Descend;
  };
  return has_node(loss, name) && !walk_graph(root_of(loss), find_other_rows);
}

void backward_from_nodes(const at::Tensor& loss, std::string_view name, bool retain_graph) {
  torch::autograd::edge_list roots;
  torch::autograd::variable_list gradients;
  walk_graph(root_of(loss), [&](const Edge& edge) {
    if (!is_named(edge, name)) return Walk::Descend;
    roots.push_back(edge);
    gradients.push_back(edge.function->input_metadata(edge.input_nr).zeros_like());
    return Walk::Descend;
  });
  if (roots.empty()) return;
  Engine::get_default_engine().execute(roots, gradients, retain_graph, /*create_graph=*/false,
                                       /*accumulate_grad=*/true);
}

void for_each_product_of_leaf(const at::Tensor& loss,
                              c10::function_ref<void(const at::Tensor&, at::ScalarType)> visit) {
  walk_graph(root_of(loss), [&](const Edge& edge) {
    const torch::autograd::Node& node = *edge.function;
    if (!is_product(node)) return Walk::Descend;
    std::vector<at::Tensor> leaves;
    for (const auto& next : node.next_edges()) leaves.push_back(leaf_behind(next.function.get()));
    if (leaves.size() == 2 && leaves[0].is_same(leaves[1])) return Walk::Descend;
    for (const at::Tensor& leaf : leaves) {
      if (leaf.defined()) visit(leaf, node.input_metadata(0).dtype().toScalarType());
    }
    return Walk::Descend;
  });
}

}  // namespace accel::detail
