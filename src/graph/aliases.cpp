#include "graph/aliases.hpp"

#include <algorithm>
#include <numeric>

#include "graph/operators.hpp"

namespace accel::detail {
namespace {

bool writes_to_an_input(const Graph& graph) {
  const Aliases inner(graph);
  return std::ranges::any_of(graph.inputs, [&](ValueId input) { return inner.is_written(input); });
}

const c10::AliasInfo* declared_alias(const Node& node, const std::string& name) {
  const auto handle = find_operator(node.target);
  const auto index = handle ? handle->schema().argumentIndexWithName(name) : std::nullopt;
  return handle && index ? handle->schema().arguments()[*index].alias_info() : nullptr;
}

}  // namespace

Aliases::Aliases(const Graph& graph)
    : owners(graph.values.size()),
      is_viewed(owners.size()),
      last_writes(owners.size()),
      outside_holders(owners.size()) {
  std::iota(owners.begin(), owners.end(), 0);
  for (size_t index = 0; index < graph.nodes.size(); ++index) add(graph.nodes[index], index);
  for (const ValueId input : graph.inputs) ++outside_holders[input.index];
  for (const Argument& output : graph.outputs)
    output.for_each_value([&](ValueId value) { ++outside_holders[owners[value.index]]; });
}

void Aliases::add(const Node& node, size_t index) {
  const bool may_write_all = std::ranges::any_of(node.inputs, [](const auto& input) {
    const auto* inner = input.second.template as<Argument::Subgraph>();
    return inner != nullptr && writes_to_an_input(**inner);
  });
  // The schemas do not tell that these may return their input, or that statistics are updated.
  const bool may_pass_on = node.target.ends_with("dropout") || node.target == "aten::type_as";
  for (const auto& input : node.inputs) {
    const std::string& name = input.first;
    const c10::AliasInfo* alias = declared_alias(node, name);
    const bool writes =
        may_write_all || name.starts_with("running_") || (alias != nullptr && alias->isWrite());
    input.second.for_each_value([&](ValueId value) {
      const size_t owner = owners[value.index];
      if (writes) last_writes[owner] = index;
      if (alias != nullptr && !writes) is_viewed[owner] = true;
      if (alias == nullptr && !(may_pass_on && name != "other")) return;
      for (const Argument& result : node.outputs)
        result.for_each_value([&](ValueId made) { owners[made.index] = owner; });
    });
  }
}

}  // namespace accel::detail
