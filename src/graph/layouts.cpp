#include <algorithm>

#include "graph/aliases.hpp"
#include "graph/fusion.hpp"

namespace accel::detail {
namespace {

bool is_convolution(const Node& node) {
  return node.target.starts_with("aten::conv2d") || node.target == "aten::convolution";
}

bool reads_strides(const Node& node) {
  const auto has = [&](std::string_view word) {
    return node.target.find(word) != std::string::npos;
  };
  const bool has_subgraph = std::ranges::any_of(node.inputs, [](const auto& input) {
    return input.second.template as<Argument::Subgraph>() != nullptr;
  });
  const bool is_extension =
      has("::") && !node.target.starts_with("aten::") && !node.target.starts_with("accel::");
  return has("stride") || has("view_as_complex") || has("view.dtype") || has("resize") ||
         is_extension || (has_subgraph && !node.target.starts_with("accel::"));
}

// Whether `reshape` or `contiguous` returns a view or a copy depends on the layout, and a write
// would show which.
bool writes_viewed_memory(const Graph& graph) {
  const Aliases aliases(graph);
  return std::ranges::any_of(aliases.owners, [&](size_t owner) {
    return aliases.is_viewed[owner] && aliases.last_writes[owner];
  });
}

void pass_through(Graph& graph, const char* function, const std::string& module,
                  Argument& argument) {
  const Argument result{ValueId{graph.values.size()}};
  graph.values.emplace_back();
  graph.nodes.push_back(
      {.target = function, .inputs = {{"", argument}}, .outputs = {result}, .module = module});
  argument = result;
}

}  // namespace

Graph prefer_channels_last(const Graph& graph) {
  if (std::ranges::none_of(graph.nodes, is_convolution) ||
      std::ranges::any_of(graph.nodes, reads_strides) || writes_viewed_memory(graph))
    return graph;
  Graph result = graph;
  result.nodes.clear();
  for (Node node : graph.nodes) {
    if (node.target == "aten::view_as") node.target = "aten::reshape_as";
    const bool is_view = node.target == "aten::view" || node.target == "aten::_unsafe_view";
    if (is_view) node.target = "aten::reshape";
    for (auto& [name, argument] : node.inputs) {
      if (is_view && name == "size") name = "shape";
      if (name == "input" && is_convolution(node))
        pass_through(result, "accel::channels_last", node.module, argument);
    }
    result.nodes.push_back(std::move(node));
  }
  for (Argument& output : result.outputs) pass_through(result, "accel::contiguous", "", output);
  return result;
}

}  // namespace accel::detail
