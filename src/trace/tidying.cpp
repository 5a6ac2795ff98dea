#include "trace/tidying.hpp"

#include <accel/detail/model_tensors.hpp>

#include <algorithm>
#include <numeric>
#include <ranges>

#include "graph/aliases.hpp"
#include "graph/parts.hpp"
#include "graph/pattern.hpp"

namespace accel::detail {
namespace {

// For each node, the module whose state it reads, itself or through a view.
std::vector<std::optional<std::string>> find_readers(const Graph& graph, const Aliases& aliases) {
  std::vector<std::optional<std::string>> modules;
  for (const Node& node : graph.nodes) {
    auto& module = modules.emplace_back();
    for (const auto& [name, argument] : node.inputs) {
      argument.for_each_value([&](ValueId value) {
        const GraphValue& owner = graph.values[aliases.owners[value.index]];
        if (owner.is_state && !module) module = parent_path(owner.name);
      });
    }
  }
  return modules;
}

// The elements of the activations that exist before each node, and are used from there on.
std::vector<int64_t> count_alive(const Graph& graph, const Aliases& aliases) {
  const DataFlow flow(graph);
  std::vector<int64_t> alive(graph.nodes.size() + 2);
  for (size_t value = 0; value < graph.values.size(); ++value) {
    const auto& sizes = graph.values[value].sizes;
    const auto maker = flow.makers[value];
    if (!maker || !sizes || flow.users[value].empty() ||
        graph.values[aliases.owners[value]].is_state)
      continue;
    alive[*maker + 1] += c10::multiply_integers(*sizes);
    alive[flow.users[value].back() + 1] -= c10::multiply_integers(*sizes);
  }
  std::partial_sum(alive.begin(), alive.end(), alive.begin());
  return alive;
}

class LinearFinder {
 public:
  explicit LinearFinder(Graph& graph) : graph_(graph), flow_(graph), aliases_(graph) {}

  void visit(Node& product) {
    const bool has_bias = product.target == "aten::addmm" && product.inputs.size() == 3;
    if (!has_bias && product.target != "aten::matmul" && product.target != "aten::mm") return;
    Node* turn = only_for(product.inputs.back().second);
    if (turn == nullptr || turn->target != "aten::t") return;
    const Argument weight = turn->inputs[0].second;
    const auto sizes = graph_.sizes_of(weight);
    if (!sizes || sizes->size() != 2 || aliases_.is_written(*weight.as<ValueId>())) return;
    const Argument first = product.inputs[0].second;
    if (has_bias && graph_.sizes_of(first) != std::vector{sizes->at(0)}) return;
    product.target = "aten::linear";
    product.inputs = {{"input", has_bias ? product.inputs[1].second : first}, {"weight", weight}};
    turn->target.clear();
    if (has_bias) {
      product.inputs.emplace_back("bias", first);
      return;
    }

    Node* sum = &product != &graph_.nodes.back() ? std::next(&product) : nullptr;
    if (sum == nullptr || sum->target != "aten::add_.Tensor" || sum->inputs.size() != 2 ||
        only_for(sum->inputs[0].second) != &product ||
        graph_.sizes_of(sum->inputs[1].second) != std::vector{sizes->at(0)} ||
        !graph_.values[sum->inputs[1].second.as<ValueId>()->index].is_state)
      return;
    product.inputs.emplace_back("bias", sum->inputs[1].second);
    product.outputs = sum->outputs;
    sum->target.clear();
  }

 private:
  // The node that makes a value with a single use.
  [[nodiscard]] Node* only_for(const Argument& argument) const {
    const auto* value = argument.as<ValueId>();
    if (value == nullptr || flow_.users[value->index].size() != 1) return nullptr;
    const auto maker = flow_.makers[value->index];
    return maker ? &graph_.nodes[*maker] : nullptr;
  }

  Graph& graph_;
  DataFlow flow_;
  Aliases aliases_;
};

}  // namespace

Graph with_modules(Graph graph) {
  const Aliases aliases(graph);
  const auto readers = find_readers(graph, aliases);
  const auto alive = count_alive(graph, aliases);
  std::string module;
  size_t begin = 0;
  for (size_t index = 0; index < graph.nodes.size(); ++index) {
    const auto& reader = readers[index];
    graph.nodes[index].module = module;
    if (!reader) continue;
    size_t change = index;
    for (size_t place = index; place-- > begin;) {
      if (alive[place] < alive[change]) change = place;
    }
    module = *reader;
    for (; change <= index; ++change) graph.nodes[change].module = module;
    begin = index + 1;
  }
  return graph;
}

std::set<std::string> modules_of_regions(const Graph& graph,
                                         std::span<const std::pair<size_t, size_t>> regions) {
  const auto readers = find_readers(graph, Aliases(graph));
  std::set<std::string> modules;
  for (const auto& [begin, end] : regions) {
    std::set<std::string> inside;
    for (const auto& reader : std::span(readers).subspan(begin, end - begin)) {
      if (reader && !reader->empty()) inside.insert(*reader);
    }
    if (inside.empty()) continue;
    std::string_view common = *inside.begin();
    const auto has_all = [&] {
      return std::ranges::all_of(inside, [&](const auto& one) { return is_inside(one, common); });
    };
    while (!common.empty() && !has_all()) common = parent_path(common);
    common.empty() ? modules.merge(inside) : static_cast<void>(modules.emplace(common));
  }
  return modules;
}

Graph with_python_operators(Graph graph) {
  static const std::set<std::string_view> arithmetic{"aten::add.Scalar", "aten::sub.Scalar",
                                                     "aten::mul.Scalar", "aten::div.Scalar"};
  LinearFinder finder(graph);
  for (Node& node : graph.nodes) {
    finder.visit(node);
    if (arithmetic.contains(node.target))
      node.target = node.target.substr(0, node.target.find('.')) + ".Tensor";
  }
  std::erase_if(graph.nodes, [](const Node& node) { return node.target.empty(); });
  return graph;
}

Graph without_unused_calls(Graph graph) {
  std::vector<bool> is_used(graph.values.size());
  const auto use = [&](ValueId value) { is_used[value.index] = true; };
  for (const Argument& output : graph.outputs) output.for_each_value(use);
  for (Node& node : std::views::reverse(graph.nodes)) {
    const auto handle = find_operator(node.target);
    bool is_needed = !handle || handle->schema().is_mutable() ||
                     handle->hasTag(at::Tag::nondeterministic_seeded) ||
                     node.input("running_mean") != nullptr;
    for (const Argument& result : node.outputs)
      result.for_each_value([&](ValueId value) { is_needed = is_needed || is_used[value.index]; });
    if (!is_needed) node = {};
    for (const auto& [name, argument] : node.inputs) argument.for_each_value(use);
  }
  std::erase_if(graph.nodes, [](const Node& node) { return node.target.empty(); });
  return graph;
}

}  // namespace accel::detail
