#include "graph/fusion.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

#include "graph/operators.hpp"
#include "graph/parts.hpp"
#include "graph/pattern.hpp"

namespace accel::detail {
namespace {

constexpr auto no_end = static_cast<double>(std::numeric_limits<int64_t>::max());

struct Formula {
  std::vector<Term> operands;
  std::vector<Term> constants{};
};

// Each of these gets the two operands of the formula's last operator, and is tried in both orders.
using Matcher = std::optional<Formula> (*)(const Term& first, const Term& second);

// weight * (x * rsqrt(mean(x ** 2, -1, keepdim=True) + eps))
std::optional<Formula> match_rms_norm(const Term& weight, const Term& second) {
  const Term scaled = second.made_by("aten::mul.Tensor");
  const Term sum = scaled["other"].made_by("aten::rsqrt")["self"].made_by("aten::add.Tensor");
  const Term mean = sum["self"].made_by("aten::mean.dim");
  const Term square = mean["self"].made_by("aten::pow.Tensor_Scalar");
  if (square["exponent"].number() != 2 || !square["self"].is_same_value(scaled["self"]) ||
      mean["dim"].item(0, 1).number() != -1 || mean["keepdim"].number() != 1 ||
      !mean.lacks("dtype"))
    return std::nullopt;
  return Formula{.operands = {scaled["self"], weight}, .constants = {sum["other"]}};
}

// silu(gate) * up
std::optional<Formula> match_gate(const Term& first, const Term& up) {
  return Formula{.operands = {first.made_by("aten::silu")["self"], up}};
}

// x * cos + cat([-x[..., half:], x[..., :half]], -1) * sin
std::optional<Formula> match_rotary(const Term& first, const Term& second) {
  const Term straight = first.made_by("aten::mul.Tensor");
  const Term turned = second.made_by("aten::mul.Tensor");
  const Term joined = turned["self"].made_by("aten::cat");
  const Term high =
      joined["tensors"].item(0, 2).made_by("aten::neg")["self"].made_by("aten::slice.Tensor");
  const Term low = joined["tensors"].item(1, 2).made_by("aten::slice.Tensor");
  const auto is_last = [](const Term& call) {
    return call["dim"].number() == 3 || call["dim"].number() == -1;
  };
  const auto slices_x = [&](const Term& slice) {
    return slice["self"].is_same_value(straight["self"]) && is_last(slice) && slice.lacks("step");
  };
  if (!is_last(joined) || !slices_x(high) || !slices_x(low) || low["start"].number() != 0 ||
      low["end"].number() != high["start"].number() || high["end"].number() != no_end)
    return std::nullopt;
  return Formula{.operands = {straight["self"], straight["other"], turned["other"]},
                 .constants = {low["end"]}};
}

// (x * 0.5) * (tanh((x + x ** 3 * 0.044715) * sqrt(2 / pi)) + 1)
std::optional<Formula> match_tanh_gelu(const Term& first, const Term& second) {
  const Term half = first.made_by("aten::mul.Tensor");
  const Term raised = second.made_by("aten::add.Tensor");
  const Term angle = raised["self"].made_by("aten::tanh")["self"].made_by("aten::mul.Tensor");
  const Term sum = angle["self"].made_by("aten::add.Tensor");
  const Term term = sum["other"].made_by("aten::mul.Tensor");
  const Term cube = term["self"].made_by("aten::pow.Tensor_Scalar");
  const Term x = half["self"];
  if (half["other"].number() != 0.5 || raised["other"].number() != 1 ||
      term["other"].number() != 0.044715 ||
      std::abs(angle["other"].number().value_or(0) - std::sqrt(2 / std::numbers::pi)) > 1e-8 ||
      cube["exponent"].number() != 3 || !cube["self"].is_same_value(x) ||
      !sum["self"].is_same_value(x))
    return std::nullopt;
  return Formula{.operands = {x}};
}

// relu(batch_norm(x))
std::optional<Formula> match_batch_norm(const Term& first, const Term& /*second*/) {
  const Term norm = first.made_by("aten::batch_norm");
  if (norm["training"].number() != 1) return std::nullopt;
  return Formula{.operands = {norm["input"], norm["weight"], norm["bias"], norm["running_mean"],
                              norm["running_var"]},
                 .constants = {norm["momentum"], norm["eps"]}};
}

// relu(batch_norm(x) + residual), or with the residual first
template <bool Swaps>
std::optional<Formula> match_residual(const Term& first, const Term& second) {
  const Term sum = first.made_by("aten::add.Tensor");
  auto formula = match_batch_norm(sum[Swaps ? "other" : "self"], second);
  if (formula) formula->operands.push_back(sum[Swaps ? "self" : "other"]);
  return formula;
}

struct FusionRule {
  const char* function;
  const char* last_operator;
  Matcher match;
};

constexpr std::array<FusionRule, 7> fusion_rules{
    {{"accel::rms_norm", "aten::mul.Tensor", match_rms_norm},
     {"accel::gate", "aten::mul.Tensor", match_gate},
     {"accel::tanh_gelu", "aten::mul.Tensor", match_tanh_gelu},
     {"accel::rotary", "aten::add.Tensor", match_rotary},
     {"accel::batch_norm_relu", "aten::relu", match_batch_norm},
     {"accel::batch_norm_add_relu", "aten::relu", match_residual<false>},
     {"accel::batch_norm_add_relu", "aten::relu", match_residual<true>}}};

bool may_write(const Node& node) {
  // BatchNorm's schema does not tell that it updates its statistics.
  if (node.input("running_mean") != nullptr) return true;
  const auto handle = find_operator(node.target);
  return handle ? handle->schema().is_mutable() : node.target.find("::") != std::string::npos;
}

// The nodes run together in the place of the last, so nothing else may use their results, and
// no write may change places with another node.
bool can_be_fused(const PatternMatch& match) {
  const size_t last = *match.nodes.rbegin();
  bool is_closed = true;
  bool has_written = false;
  for (size_t index = *match.nodes.begin(); index < last; ++index) {
    const Node& node = match.graph.nodes[index];
    if (!match.nodes.contains(index)) {
      if (has_written || may_write(node)) return false;
      continue;
    }
    has_written = has_written || may_write(node);
    for (const Argument& result : node.outputs) {
      result.for_each_value([&](ValueId value) {
        for (const size_t user : match.flow.users[value.index])
          is_closed = is_closed && match.nodes.contains(user);
      });
    }
  }
  return is_closed;
}

std::optional<Node> try_rule(PatternMatch& match, const Node& last, const FusionRule& rule,
                             bool swaps) {
  if (!last.target.starts_with(rule.last_operator) || last.outputs.size() != 1) return std::nullopt;
  const Term call = Term(match, last.outputs.data()).made_by(rule.last_operator);
  const auto formula = rule.match(call[swaps ? "other" : "self"], call[swaps ? "self" : "other"]);
  if (!formula || !std::ranges::all_of(formula->constants,
                                       [](const Term& term) { return term.number().has_value(); }))
    return std::nullopt;
  std::vector<ValueId> operands;
  for (const Term& term : formula->operands) {
    const auto value = term.value();
    if (!value || match.nodes.contains(match.flow.makers[value->index].value_or(SIZE_MAX)))
      return std::nullopt;
    operands.push_back(*value);
  }
  const std::vector nodes(match.nodes.begin(), match.nodes.end());
  auto inner =
      can_be_fused(match) ? subgraph_of(match.graph, nodes, operands, last.outputs) : std::nullopt;
  if (!inner) return std::nullopt;
  Node fused{.target = rule.function, .outputs = last.outputs, .module = last.module};
  fused.inputs.emplace_back("", Argument{std::make_shared<const Graph>(std::move(*inner))});
  for (const ValueId operand : operands) fused.inputs.emplace_back("", Argument{operand});
  for (const Term& constant : formula->constants)
    fused.inputs.emplace_back("", *constant.argument());
  return fused;
}

}  // namespace

Graph fuse_operators(const Graph& graph) {
  const DataFlow flow(graph);
  Graph result = graph;
  std::vector<bool> is_taken(graph.nodes.size());
  std::vector<bool> is_dropped(graph.nodes.size());
  for (size_t index = 0; index < graph.nodes.size(); ++index) {
    for (size_t attempt = 0; attempt < 2 * fusion_rules.size(); ++attempt) {
      PatternMatch match{.graph = graph, .flow = flow};
      auto fused =
          try_rule(match, graph.nodes[index], fusion_rules.at(attempt / 2), attempt % 2 == 1);
      if (!fused || std::ranges::any_of(match.nodes, [&](size_t node) { return is_taken[node]; }))
        continue;
      for (const size_t node : match.nodes) {
        is_taken[node] = true;
        is_dropped[node] = node != index;
      }
      result.nodes[index] = std::move(*fused);
    }
  }
  std::vector<Node> nodes;
  for (size_t index = 0; index < result.nodes.size(); ++index) {
    if (!is_dropped[index]) nodes.push_back(std::move(result.nodes[index]));
  }
  result.nodes = std::move(nodes);
  return result;
}

Graph drop_whole_slices(const Graph& graph) {
  Graph result = graph;
  for (Node& node : result.nodes) {
    const auto is = [&](const char* name, int64_t usual) {
      const Argument* given = node.input(name);
      return given == nullptr || given->is_none() ||
             (given->as<int64_t>() != nullptr && *given->as<int64_t>() == usual);
    };
    const Argument* self = node.input("self");
    if (node.target == "aten::slice.Tensor" && self != nullptr && is("start", 0) && is("step", 1) &&
        is("end", std::numeric_limits<int64_t>::max())) {
      node.inputs = {{"self", Argument(*self)}};
      node.target = "aten::alias";
    }
  }
  return result;
}

}  // namespace accel::detail
