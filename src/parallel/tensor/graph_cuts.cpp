#include "parallel/tensor/graph_cuts.hpp"

#include <algorithm>
#include <numeric>
#include <ranges>

#include "base/report.hpp"
#include "base/text.hpp"
#include "graph/aliases.hpp"
#include "graph/pattern.hpp"

namespace accel::detail {
namespace {

using Ending = GraphCuts::Ending;

// A linear layer or an embedding whose weight may be cut.
struct WeightedCall {
  size_t node = 0;
  ValueId input{}, weight{};
  Argument bias{};
  /// The weight's dim for the outputs. For an embedding that is its rows.
  int64_t out_dim = 0;
  int64_t inputs = 0, outputs = 0;
  /// The last dim of the input and of the result.
  int64_t last_dim = 0;
  bool is_embedding = false;
  CutStyle style{};
};

std::optional<WeightedCall> find_weighted_call(const Graph& graph, size_t index,
                                               const CutRequest& request) {
  struct Form {
    const char *input, *weight, *bias;
    int64_t out_dim;
  };
  static const std::map<std::string_view, Form> forms{
      {"aten::linear", {"input", "weight", "bias", 0}},
      {"aten::addmm", {"mat1", "mat2", "self", 1}},
      {"aten::mm", {"self", "mat2", "", 1}},
      {"aten::matmul", {"self", "other", "", 1}},
      {"aten::embedding", {"indices", "weight", "", 0}}};
  const Node& node = graph.nodes[index];
  const auto form = forms.find(node.target);
  if (form == forms.end() || node.outputs.size() != 1 || !graph.sizes_of(node.outputs[0]))
    return std::nullopt;
  const auto [input_name, weight_name, bias_name, out_dim] = form->second;
  for (const auto& [name, argument] : node.inputs) {
    const bool is_on = argument.as<bool>() == nullptr || *argument.as<bool>();
    if (name != input_name && name != weight_name && name != bias_name && name != "padding_idx" &&
        is_on)
      return std::nullopt;
  }
  const auto given = [&](const char* name) {
    return node.input(name) != nullptr ? *node.input(name) : Argument();
  };
  const Argument input = given(input_name);
  const Argument weight = given(weight_name);
  const auto input_sizes = graph.sizes_of(input);
  const auto sizes = graph.sizes_of(weight);
  if (!input_sizes || !sizes || sizes->size() != 2 ||
      !request.weights.contains(weight.as<ValueId>()->index))
    return std::nullopt;
  const auto style = request.styles.find(node.module);
  return WeightedCall{.node = index,
                      .input = *input.as<ValueId>(),
                      .weight = *weight.as<ValueId>(),
                      .bias = given(bias_name),
                      .out_dim = out_dim,
                      .inputs = (*sizes)[1 - out_dim],
                      .outputs = (*sizes)[out_dim],
                      .last_dim = std::ssize(*input_sizes) - 1,
                      .is_embedding = node.target == "aten::embedding",
                      .style = style != request.styles.end() ? style->second : CutStyle::Automatic};
}

std::set<int64_t> ends_of_parts(const Cut& cut) {
  std::set<int64_t> ends;
  std::partial_sum(cut.parts.begin(), cut.parts.end(), std::inserter(ends, ends.end()));
  return ends;
}

class CutPlanner {
 public:
  CutPlanner(const Graph& graph, const CutRequest& request)
      : graph_(graph), request_(request), flow_(graph), aliases_(graph) {
    for (size_t index = 0; index < graph.nodes.size(); ++index) {
      if (auto call = find_weighted_call(graph, index, request))
        calls_.emplace(index, std::move(*call));
    }
    plan_.cuts = request.decided_cuts;
  }

  GraphCuts run() {
    for (size_t index = 0; index < graph_.nodes.size(); ++index) try_loss(index);
    cut_vocabulary();
    for (const auto& [index, call] : std::views::reverse(calls_)) {
      if (!plan_.steps.contains(index) && !call.is_embedding) try_rows(call);
    }
    for (const auto& [index, call] : calls_) {
      if (!plan_.steps.contains(index)) finish_alone(call);
    }
    for (const auto& [value, name] : request_.weights) {
      if (plan_.cuts.contains(name)) plan_.slices[value] = plan_.cuts.at(name);
    }
    return std::move(plan_);
  }

 private:
  // Calls and cuts that are taken together, or not at all.
  struct Trial {
    GraphCuts found{};
    /// By value and then by the node that wants it cut so.
    std::map<size_t, std::map<size_t, Cut>> wanted{};
    std::set<size_t> waiting{};
    bool has_columns = false;
  };

  // Whether the weight can have this cut. If so, it is noted in `found`.
  bool cut_weight(ValueId weight, const Cut& cut, GraphCuts& found) const {
    const auto name = request_.weights.find(weight.index);
    const auto divides = [&](int64_t part) { return part > 0 && part % request_.ranks == 0; };
    if (name == request_.weights.end() || aliases_.is_written(weight) ||
        !std::ranges::all_of(cut.parts, divides))
      return false;
    const auto known = plan_.cuts.find(name->second);
    if (known != plan_.cuts.end() ? known->second != cut : request_.decided.contains(name->second))
      return false;
    return found.cuts.try_emplace(name->second, cut).first->second == cut;
  }

  bool cut_columns(const WeightedCall& call, const std::vector<int64_t>& parts, Ending ending,
                   GraphCuts& found) const {
    if (call.style == CutStyle::Whole || (call.style == CutStyle::Rows && !call.is_embedding))
      return false;
    GraphCuts own{.cuts = found.cuts, .reasons = {}, .steps = {}, .slices = {}};
    SplitCall split{.node = graph_.nodes[call.node],
                    .sliced = {{call.weight.index, {call.out_dim, parts}}}};
    if (!call.bias.is_none()) {
      if (graph_.sizes_of(call.bias) != std::vector{call.outputs}) return false;
      split.sliced[call.bias.as<ValueId>()->index] = {0, parts};
    }
    for (const auto& [value, cut] : split.sliced) {
      if (!cut_weight({value}, cut, own)) return false;
    }
    found.cuts = std::move(own.cuts);
    found.steps[call.node] = {.call = std::move(split), .ending = ending};
    return true;
  }

  // The last linear layer with the embeddings that have a row for each of its outputs, or else the
  // first embedding.
  void cut_vocabulary() {
    std::vector<int64_t> tables;
    for (const auto& [index, call] : calls_) {
      if (call.is_embedding) tables.push_back(call.outputs);
    }
    if (tables.empty() || !request_.cuts_vocabulary) return;
    const auto& [last, head] = *calls_.rbegin();
    const int64_t words = std::ranges::count(tables, head.outputs) > 0 ? head.outputs : tables[0];
    for (const auto& [index, call] : calls_) {
      if ((call.is_embedding || index == last) && call.outputs == words) cut_alone(call);
    }
  }

  bool cut_alone(const WeightedCall& call) {
    GraphCuts found;
    if (!cut_columns(call, {call.outputs}, call.is_embedding ? Ending::LookUp : Ending::Gather,
                     found))
      return false;
    take(std::move(found));
    return true;
  }

  void take(GraphCuts found) {
    plan_.cuts.merge(found.cuts);
    plan_.steps.merge(found.steps);
    plan_.slices.merge(found.slices);
  }

  void try_rows(const WeightedCall& call) {
    Trial trial;
    const Cut rows{1 - call.out_dim, {call.inputs}};
    if (call.style == CutStyle::Whole || call.style == CutStyle::Columns || call.last_dim < 0 ||
        !cut_weight(call.weight, rows, trial.found))
      return;
    Node product = graph_.nodes[call.node];
    if (product.target == "aten::linear") {
      product.inputs = {{"input", {call.input}}, {"weight", {call.weight}}};
    } else {
      product.target = "aten::matmul";
      product.inputs = {{"self", {call.input}}, {"other", {call.weight}}};
    }
    const Cut features{call.last_dim, {call.inputs}};
    const SplitCall split{.node = product,
                          .sliced = {{call.input.index, features}, {call.weight.index, rows}}};
    trial.found.steps[call.node] = {.call = split, .ending = Ending::Sum, .bias = call.bias};
    want(trial, call.node, call.input.index, features);
    if (follow_all(trial) && (trial.has_columns || call.style == CutStyle::Rows))
      take(std::move(trial.found));
  }

  void try_loss(size_t index) {
    const Node& node = graph_.nodes[index];
    if (node.target != "aten::cross_entropy_loss" || !request_.cuts_vocabulary ||
        !request_.cuts_loss)
      return;
    const auto is_fixed = [](const auto& input) {
      return input.first == "self" || input.first == "target" ||
             input.second.template as<ValueId>() == nullptr;
    };
    const Argument& logits = node.inputs.at(0).second;
    const auto sizes = graph_.sizes_of(logits).value_or(std::vector<int64_t>());
    const auto targets = graph_.sizes_of(node.inputs.at(1).second);
    if (sizes.size() != 2 || !targets || targets->size() != 1 ||
        !std::ranges::all_of(node.inputs, is_fixed))
      return;
    Trial trial;
    const Cut classes{1, {sizes[1]}};
    const size_t value = logits.as<ValueId>()->index;
    trial.found.steps[index] = {.call = {.node = node, .sliced = {{value, classes}}},
                                .ending = Ending::Loss};
    want(trial, index, value, classes);
    if (follow_all(trial) && trial.has_columns) take(std::move(trial.found));
  }

  // Returns whether the trial keeps the graph's result.
  bool follow_all(Trial& trial) const {
    // From the last node back, so that all who want a value have said how before it is made.
    while (!trial.waiting.empty())
      follow(trial, trial.waiting.extract(std::prev(trial.waiting.end())).value());
    // A slice of a whole value is a copy, so a write to either would not reach the other.
    return std::ranges::none_of(trial.wanted, [&](const auto& entry) {
      return !trial.found.slices.contains(entry.first) && aliases_.is_written({entry.first});
    });
  }

  void want(Trial& trial, size_t user, size_t value, const Cut& cut) const {
    trial.wanted[value][user] = cut;
    if (const auto maker = flow_.makers[value]) trial.waiting.insert(*maker);
  }

  // The cut that suits all of a value's users.
  [[nodiscard]] std::optional<Cut> agreed_cut(const Trial& trial, size_t value) const {
    const auto wanted = trial.wanted.find(value);
    if (wanted == trial.wanted.end()) return std::nullopt;
    std::set<int64_t> ends;
    for (const auto& [user, cut] : wanted->second) ends.merge(ends_of_parts(cut));
    Cut joined{.dim = wanted->second.begin()->second.dim};
    std::adjacent_difference(ends.begin(), ends.end(), std::back_inserter(joined.parts));
    const bool agree = std::ranges::all_of(flow_.users[value], [&](size_t user) {
      if (!wanted->second.contains(user))
        return user < graph_.nodes.size() && reads_dynamic_size(graph_, graph_.nodes[user]);
      const Cut& own = wanted->second.at(user);
      const Range window = trial.found.steps.at(user).call.window;
      return own.dim == joined.dim &&
             std::all_of(
                 ends.upper_bound(window.begin), ends.lower_bound(window.end),
                 [own_ends = ends_of_parts(own)](int64_t end) { return own_ends.contains(end); });
    });
    return agree ? std::optional(joined) : std::nullopt;
  }

  void follow(Trial& trial, size_t index) const {
    const Node& node = graph_.nodes[index];
    std::vector<size_t> values;
    for (const Argument& result : node.outputs)
      result.for_each_value([&](ValueId value) { values.push_back(value.index); });
    std::vector<Cut> cuts;
    for (const size_t value : values) {
      const auto cut = agreed_cut(trial, value);
      if (!cut || plan_.steps.contains(index)) return;
      cuts.push_back(*cut);
    }
    if (const auto call = calls_.find(index); call != calls_.end()) {
      if (call->second.is_embedding || cuts[0].dim != call->second.last_dim ||
          !cut_columns(call->second, cuts[0].parts, Ending::Nothing, trial.found))
        return;
      trial.has_columns = true;
    } else {
      auto split = split_call(graph_, node, cuts, {.of = request_.ranks});
      if (!split) return;
      for (const auto& [value, cut] : split->sliced) want(trial, index, value, cut);
      trial.found.steps[index] = {.call = std::move(*split)};
    }
    for (size_t place = 0; place < values.size(); ++place) {
      trial.found.slices[values[place]] = cuts[place];
      for (const auto& [user, cut] : trial.wanted.at(values[place]))
        trial.found.steps.at(user).call.sliced[values[place]] = cuts[place];
    }
  }

  void finish_alone(const WeightedCall& call) {
    const std::string& name = request_.weights.at(call.weight.index);
    const bool is_asked = call.style == CutStyle::Columns || call.style == CutStyle::Rows;
    if (((is_asked || plan_.cuts.contains(name)) && cut_alone(call)) || plan_.cuts.contains(name))
      return;
    if (is_asked && !request_.decided.contains(name)) {
      fail("tp_plan cannot cut {}, which has {} inputs and {} outputs, that way among {} ranks",
           printable(graph_.nodes[call.node].module), call.inputs, call.outputs, request_.ranks);
    }
    std::string reason = call.is_embedding
                             ? "only the vocabulary is cut"
                             : "no layer pairs with it in slices that tp_size divides";
    if (call.outputs % request_.ranks != 0)
      reason = fmt::format("tp_size does not divide {}", call.outputs);
    plan_.reasons[name] = call.style == CutStyle::Whole ? "tp_plan says so" : reason;
  }

  const Graph& graph_;
  const CutRequest& request_;
  DataFlow flow_;
  Aliases aliases_;
  std::map<size_t, WeightedCall> calls_;
  GraphCuts plan_;
};

}  // namespace

GraphCuts plan_graph_cuts(const Graph& graph, const CutRequest& request) {
  return CutPlanner(graph, request).run();
}

}  // namespace accel::detail
