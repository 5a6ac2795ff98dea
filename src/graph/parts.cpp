#include "graph/parts.hpp"

#include <algorithm>
#include <numeric>

#include "base/report.hpp"
#include "base/text.hpp"
#include "graph/aliases.hpp"
#include "graph/pattern.hpp"

namespace accel::detail {
namespace {

// A place in a graph is the index of the node after it.
class Crossings {
 public:
  explicit Crossings(const Graph& graph) : graph_(graph), flow_(graph), aliases_(graph) {}

  /// The values that exist before `begin`, and are used from there up to before `end`.
  [[nodiscard]] std::vector<ValueId> entering(size_t begin, size_t end = SIZE_MAX) const {
    std::vector<ValueId> found;
    for (size_t value = 0; value < graph_.values.size(); ++value) {
      const auto next = std::ranges::lower_bound(flow_.users[value], begin);
      if (next != flow_.users[value].end() && *next < end &&
          (!flow_.makers[value] || flow_.makers[value] < begin))
        found.push_back({value});
    }
    return found;
  }

  [[nodiscard]] bool is_made_from(ValueId value, size_t place) const {
    return flow_.makers[value.index] >= place;
  }

  /// Whether the values that cross the place could be copied there, each on its own.
  [[nodiscard]] bool can_be_copied(size_t place) const {
    std::set<size_t> owners;
    return std::ranges::all_of(entering(place), [&](ValueId value) {
      const size_t owner = aliases_.owners[value.index];
      const auto& write = aliases_.last_writes[owner];
      if (write && graph_.values[owner].is_state) return flow_.users[owner].front() >= place;
      return write < place || owners.insert(owner).second;
    });
  }

 private:
  const Graph& graph_;
  DataFlow flow_;
  Aliases aliases_;
};

Graph nodes_between(const Graph& graph, size_t begin, size_t end, std::span<const ValueId> inputs,
                    std::vector<Argument> outputs) {
  std::vector<size_t> nodes(end - begin);
  std::iota(nodes.begin(), nodes.end(), begin);
  auto part = subgraph_of(graph, nodes, inputs, std::move(outputs));
  if (!part) fail("a part of the graph uses a value that it is not given");
  return std::move(*part);
}

std::vector<Argument> as_arguments(std::span<const ValueId> values) {
  std::vector<Argument> arguments;
  for (const ValueId value : values) arguments.push_back({value});
  return arguments;
}

// From the outermost in, and with the path itself.
std::vector<std::string> enclosing_modules(const std::string& path) {
  std::vector<std::string> paths;
  for (size_t end = 0; end < path.size(); ++end) {
    end = std::min(path.find('.', end), path.size());
    paths.push_back(path.substr(0, end));
  }
  return paths;
}

// The outermost of `modules` that has the path inside it, or else empty.
std::string find_enclosing(const std::string& path, const std::set<std::string>& modules) {
  for (std::string& outer : enclosing_modules(path)) {
    if (modules.contains(outer)) return std::move(outer);
  }
  return {};
}

Node as_region(const Graph& graph, const Crossings& crossings, size_t begin, size_t end) {
  auto inputs = crossings.entering(begin, end);
  const auto state = std::ranges::stable_partition(
      inputs, [&](ValueId value) { return !graph.values[value.index].is_state; });
  auto outputs = crossings.entering(end);
  std::erase_if(outputs, [&](ValueId value) { return !crossings.is_made_from(value, begin); });
  Node region{.target = "accel::recompute",
              .outputs = as_arguments(outputs),
              .module = graph.nodes[begin].module};
  region.inputs.emplace_back("", Argument{std::make_shared<const Graph>(
                                     nodes_between(graph, begin, end, inputs, region.outputs))});
  region.inputs.emplace_back("", Argument{static_cast<int64_t>(inputs.size() - state.size())});
  for (const ValueId input : inputs) region.inputs.emplace_back("", Argument{input});
  return region;
}

}  // namespace

bool is_inside(std::string_view path, std::string_view outer) {
  return path.starts_with(outer) && (path.size() == outer.size() || path[outer.size()] == '.');
}

std::optional<Graph> subgraph_of(const Graph& graph, std::span<const size_t> nodes,
                                 std::span<const ValueId> inputs, std::vector<Argument> outputs) {
  Graph inner;
  std::map<size_t, ValueId> renamed;
  const auto add_value = [&](ValueId outer) {
    inner.values.push_back(graph.values[outer.index]);
    return renamed[outer.index] = {inner.values.size() - 1};
  };
  bool is_whole = true;
  const auto rename = [&](ValueId& value) {
    is_whole = is_whole && renamed.contains(value.index);
    value = renamed[value.index];
  };
  for (const ValueId input : inputs) inner.inputs.push_back(add_value(input));
  for (const size_t index : nodes) {
    Node& node = inner.nodes.emplace_back(graph.nodes[index]);
    for (auto& [name, argument] : node.inputs) argument.change_values(rename);
    for (Argument& result : node.outputs)
      result.change_values([&](ValueId& value) { value = add_value(value); });
  }
  inner.outputs = std::move(outputs);
  for (Argument& output : inner.outputs) output.change_values(rename);
  return is_whole ? std::optional(std::move(inner)) : std::nullopt;
}

std::set<std::string> find_repeated_blocks(const std::map<std::string, std::string>& classes) {
  std::map<std::pair<std::string, std::string>, std::vector<std::string>> siblings;
  for (const auto& [path, type] : classes) {
    const size_t number = path.find_last_not_of("0123456789") + 1;
    const auto child = classes.lower_bound(path + '.');
    if (number < path.size() && child != classes.end() && is_inside(child->first, path))
      siblings[{path.substr(0, number), type}].push_back(path);
  }
  // "block1" counts unless it holds a list of blocks, as the "layer1" of a ResNet does.
  std::set<std::string> repeated;
  for (const bool is_list : {true, false}) {
    for (const auto& [kind, paths] : siblings) {
      const auto holds_blocks = [&](const std::string& path) {
        const auto inner = repeated.lower_bound(path + '.');
        return inner != repeated.end() && is_inside(*inner, path);
      };
      if (paths.size() > 1 && is_list == (kind.first.empty() || kind.first.ends_with('.')) &&
          (is_list || std::ranges::none_of(paths, holds_blocks)))
        repeated.insert(paths.begin(), paths.end());
    }
  }
  std::set<std::string> outermost;
  for (const std::string& path : repeated) outermost.insert(find_enclosing(path, repeated));
  return outermost;
}

Graph recompute_modules(const Graph& graph, const std::set<std::string>& modules) {
  if (modules.empty()) return graph;
  const Crossings crossings(graph);
  Graph result = graph;
  result.nodes.clear();
  for (size_t begin = 0, end = 0; begin < graph.nodes.size(); begin = end) {
    const std::string module = find_enclosing(graph.nodes[begin].module, modules);
    end = begin + 1;
    // An export gives no module to some nodes that it adds, such as those that read sizes.
    for (size_t next = end; !module.empty() && next < graph.nodes.size(); ++next) {
      if (graph.nodes[next].module.empty()) continue;
      if (!is_inside(graph.nodes[next].module, module)) break;
      end = next + 1;
    }
    if (!module.empty() && crossings.can_be_copied(begin)) {
      result.nodes.push_back(as_region(graph, crossings, begin, end));
    } else {
      std::ranges::copy(std::span(graph.nodes).subspan(begin, end - begin),
                        std::back_inserter(result.nodes));
    }
  }
  return result;
}

std::vector<Segment> find_segments(const Graph& graph, const std::set<std::string>& blocks) {
  const Crossings crossings(graph);
  std::vector<Segment> segments(1);
  std::set<std::string> called;
  for (size_t index = 0; index < graph.nodes.size(); ++index) {
    const Node& node = graph.nodes[index];
    std::string entered;
    for (const std::string& path : enclosing_modules(node.module)) {
      if (called.insert(path).second && entered.empty()) entered = path;
    }
    const std::string block = find_enclosing(entered, blocks);
    if (!entered.empty() && (block.empty() || block == entered) && segments.back().elements > 0 &&
        crossings.can_be_copied(index))
      segments.push_back({.module = entered});
    for (const auto& [name, argument] : node.inputs) {
      argument.for_each_value([&](ValueId value) {
        const GraphValue& used = graph.values[value.index];
        if (used.is_state && used.sizes)
          segments.back().elements +=
              std::reduce(used.sizes->begin(), used.sizes->end(), int64_t{1}, std::multiplies());
      });
    }
  }
  if (segments.back().elements == 0) segments.pop_back();
  return segments;
}

std::vector<Graph> split_into_stages(const Graph& graph, std::span<const std::string> modules) {
  Graph whole = graph;
  whole.outputs.resize(1);
  const Crossings crossings(whole);
  std::vector<ValueId> state = whole.inputs;
  const auto is_state = [&](ValueId value) { return whole.values[value.index].is_state; };
  std::erase_if(state, std::not_fn(is_state));

  std::vector<Graph> stages;
  std::vector<ValueId> inputs = whole.inputs;
  size_t begin = 0;
  for (const std::string& module : modules) {
    const size_t end =
        std::ranges::find_if(whole.nodes,
                             [&](const Node& node) { return is_inside(node.module, module); }) -
        whole.nodes.begin();
    if (end == whole.nodes.size() || end <= begin)
      fail(
          "a pipeline stage cannot begin at {}, since the model does not first call that module "
          "after the stage before has begun",
          printable(module));
    if (!crossings.can_be_copied(end))
      fail(
          "a pipeline stage cannot begin at {}, since the model writes to a tensor that both "
          "stages would need. Choose other pp_split_points.",
          printable(module));
    auto passed = crossings.entering(end);
    std::erase_if(passed, is_state);
    stages.push_back(nodes_between(whole, begin, end, inputs, as_arguments(passed)));
    inputs = state;
    inputs.insert(inputs.end(), passed.begin(), passed.end());
    begin = end;
  }
  stages.push_back(nodes_between(whole, begin, whole.nodes.size(), inputs, whole.outputs));
  return stages;
}

}  // namespace accel::detail
