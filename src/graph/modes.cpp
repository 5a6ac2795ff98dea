#include "graph/modes.hpp"

#include <algorithm>

#include "base/report.hpp"
#include "base/text.hpp"
#include "graph/operators.hpp"

namespace accel::detail {
namespace {

std::string describe_node(const Node& node) {
  return printable(node.module.empty() ? node.target : node.target + " in " + node.module);
}

// ATen's operators that have a mode all take it under one of these names.
bool is_mode(std::string_view name) {
  return name == "train" || name == "training" || name == "use_input_stats";
}

// Without running statistics, a normalisation uses the batch's in both modes.
bool has_modes(const Node& node) {
  const Argument* mean = node.input("running_mean");
  return node.target.find("_norm") == std::string::npos || (mean != nullptr && !mean->is_none());
}

bool is_zero(const Argument* rate) {
  if (rate == nullptr) return false;
  const auto* real = rate->as<double>();
  const auto* whole = rate->as<int64_t>();
  return (real != nullptr && *real == 0) || (whole != nullptr && *whole == 0);
}

bool has_lost_training(const Node& node) {
  if (node.target == "aten::_native_batch_norm_legit_no_training") return true;
  if (is_zero(node.input("p")) || is_zero(node.input("dropout"))) return false;
  // An export leaves out a default, and only rrelu's mode has one.
  if (node.target.starts_with("aten::rrelu") && node.input("training") == nullptr) return true;
  return has_modes(node) && std::ranges::any_of(node.inputs, [](const auto& input) {
           const bool* is_on = input.second.template as<bool>();
           return is_mode(input.first) && is_on != nullptr && !*is_on;
         });
}

// The buffer, if any, that each of a graph's values is or is a view of.
using Owners = std::vector<std::string>;

class EvaluationPass {
 public:
  Graph run(const Graph& graph, std::span<const std::string> buffers) {
    Graph result = graph;
    result.nodes.clear();
    Owners owners(graph.values.size());
    for (size_t index = 0; index < std::min(buffers.size(), graph.inputs.size()); ++index)
      owners[graph.inputs[index].index] = buffers[index];
    for (Node node : graph.nodes) {
      switch_subgraphs(node, owners);
      if (const auto handle = find_operator(node.target)) switch_operator(node, *handle, owners);
      result.nodes.push_back(std::move(node));
    }
    return result;
  }

  std::optional<std::string> doubt;

 private:
  // A subgraph's inputs are the last values that its node takes.
  void switch_subgraphs(Node& node, const Owners& owners) {
    Owners passed;
    for (const auto& [name, argument] : node.inputs)
      argument.for_each_value([&](ValueId value) { passed.push_back(owners[value.index]); });
    for (auto& [name, argument] : node.inputs) {
      const auto* inner = argument.as<Argument::Subgraph>();
      if (inner == nullptr) continue;
      const size_t count = std::min((*inner)->inputs.size(), passed.size());
      argument = {std::make_shared<const Graph>(run(**inner, std::span(passed).last(count)))};
    }
  }

  void switch_operator(Node& node, const c10::OperatorHandle& handle, Owners& owners) {
    const c10::FunctionSchema& schema = handle.schema();
    for (auto& [name, argument] : node.inputs) {
      if (is_mode(name) && has_modes(node)) argument = {false};
      if (name == "dropout_p") argument = {0.0};
    }
    const bool is_switched = std::ranges::any_of(schema.arguments(), [](const auto& declared) {
      return is_mode(declared.name()) || declared.name() == "dropout_p";
    });
    if (!is_switched && handle.hasTag(at::Tag::nondeterministic_seeded) && !doubt)
      doubt = "draws random numbers by " + describe_node(node);
    if (is_switched || schema.arguments().empty()) return;

    const c10::Argument& first = schema.arguments()[0];
    const Argument* self = node.input(first.name());
    const auto* value = self != nullptr ? self->as<ValueId>() : nullptr;
    if (value == nullptr || first.alias_info() == nullptr) return;
    const std::string buffer = owners[value->index];
    for (const Argument& output : node.outputs)
      output.for_each_value([&](ValueId view) { owners[view.index] = buffer; });
    if (!first.alias_info()->isWrite() || buffer.empty()) return;
    const bool is_statistic = buffer.ends_with("running_mean") || buffer.ends_with("running_var");
    if (buffer.ends_with("num_batches_tracked") || (is_statistic && node.target == "aten::copy_")) {
      node.inputs = {{"self", Argument(*self)}};
      node.target = "aten::alias";
    } else if (!doubt) {
      doubt = fmt::format("updates its buffer {}", printable(buffer));
    }
  }
};

}  // namespace

std::optional<std::string> find_lost_training(const Graph& graph) {
  for (const Node& node : graph.nodes) {
    if (has_lost_training(node)) return describe_node(node);
    for (const auto& [name, argument] : node.inputs) {
      const auto* inner = argument.as<Argument::Subgraph>();
      if (auto found = inner != nullptr ? find_lost_training(**inner) : std::nullopt) return found;
    }
  }
  return std::nullopt;
}

EvaluationGraph for_evaluation(const Graph& graph, std::span<const std::string> buffers) {
  EvaluationPass pass;
  Graph switched = pass.run(graph, buffers);
  return {.graph = std::move(switched), .doubt = std::move(pass.doubt)};
}

}  // namespace accel::detail
