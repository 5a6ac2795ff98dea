#include "parallel/sequence/sequence_plan.hpp"

#include <algorithm>

#include "graph/operators.hpp"
#include "graph/pattern.hpp"

namespace accel::detail {
namespace {

constexpr std::string_view attention_target = "aten::scaled_dot_product_attention";

std::vector<ValueId> results_of(const Node& node) {
  std::vector<ValueId> values;
  for (const Argument& result : node.outputs)
    result.for_each_value([&](ValueId value) { values.push_back(value); });
  return values;
}

// The queries of an attention, which may be written out as a softmax that goes into a product.
// Else 0.
int64_t count_queries(const Graph& graph, const DataFlow& flow, size_t index) {
  const Node& node = graph.nodes[index];
  const auto sizes = node.outputs.empty() ? std::nullopt : graph.sizes_of(node.outputs[0]);
  if (!sizes || sizes->size() < 3) return 0;
  const int64_t rows = (*sizes)[sizes->size() - 2];
  if (node.target == attention_target) return rows;
  if (node.target != "aten::softmax.int") return 0;
  for (size_t user = index; user < graph.nodes.size();) {
    const Node& next = graph.nodes[user];
    if (next.target == "aten::matmul" || next.target == "aten::bmm") return rows;
    const auto made = results_of(next);
    const auto own = made.size() == 1 ? graph.values[made[0].index].sizes : std::nullopt;
    const bool has_same_matrices =
        own && own->size() >= 2 && std::equal(own->end() - 2, own->end(), sizes->end() - 2);
    if (!has_same_matrices || flow.users[made[0].index].empty()) break;
    user = flow.users[made[0].index].front();
  }
  return 0;
}

class SequencePlanner {
 public:
  SequencePlanner(const Graph& graph, const DataFlow& flow, SequencePlan& plan)
      : graph_(graph),
        flow_(flow),
        aliases_(graph),
        plan_(plan),
        share_{.of = plan.positions->length(), .own = plan.positions->own_count()} {
    for (const Node& node : graph.nodes) pin_written(node);
  }

  void run() {
    for (size_t index = graph_.nodes.size(); index-- > 0;) follow_back(index);
    for (size_t index = 0; index < graph_.nodes.size(); ++index) {
      if (!plan_.steps.contains(index)) follow_forward(index);
    }
  }

 private:
  // Whether nothing but its one user can see a write to the value.
  [[nodiscard]] bool is_private(ValueId value) const {
    const auto maker = flow_.makers[value.index];
    if (!maker || flow_.users[value.index].size() != 1) return false;
    if (aliases_.owners[value.index] == value.index) return true;
    const auto* source = graph_.nodes[*maker].inputs.at(0).second.as<ValueId>();
    return source != nullptr && is_private(*source);
  }

  // A slice is a copy, so memory that is written and shared stays whole.
  void pin_written(const Node& node) {
    const auto handle = find_operator(node.target);
    if (handle && !handle->schema().is_mutable()) return;
    for (const auto& input : node.inputs) {
      const bool is_first = &input == node.inputs.data();
      input.second.for_each_value([&](ValueId value) {
        if (aliases_.is_written(value) && (!handle || (is_first && !is_private(value))))
          pinned_.insert(aliases_.owners[value.index]);
      });
    }
  }

  [[nodiscard]] std::optional<SplitCall> split_attention(const Node& node, const Cut& cut) const {
    const auto sizes = [&](const char* name) {
      return graph_.sizes_of(*node.input(name)).value_or(std::vector<int64_t>());
    };
    const auto dims = std::ssize(sizes("query"));
    if (cut != Cut{dims - 2, {share_.of}} || std::ssize(sizes("key")) != dims ||
        std::ssize(sizes("value")) != dims)
      return std::nullopt;
    SplitCall call{.node = node};
    const auto slice = [&](const char* name, int64_t dim) {
      call.sliced[node.input(name)->as<ValueId>()->index] = {dim, cut.parts};
    };
    slice("query", cut.dim);
    if (sizes("key")[cut.dim] == share_.of) {
      slice("key", cut.dim);
      slice("value", cut.dim);
      call.node.target = "accel::attention";
      return call;
    }
    // Attention to another sequence, which stays whole.
    if (node.input("is_causal") != nullptr) return std::nullopt;
    const auto mask =
        node.input("attn_mask") != nullptr ? sizes("attn_mask") : std::vector<int64_t>();
    if (mask.size() >= 2 && mask[mask.size() - 2] > 1) slice("attn_mask", std::ssize(mask) - 2);
    return call;
  }

  [[nodiscard]] std::optional<SplitCall> split(const Node& node, const Cut& cut) const {
    const auto results = results_of(node);
    const auto fits = [&](ValueId value) {
      const auto& sizes = graph_.values[value.index].sizes;
      return sizes && cut.dim < std::ssize(*sizes) &&
             (*sizes)[cut.dim] == c10::sum_integers(cut.parts) &&
             !pinned_.contains(aliases_.owners[value.index]) && !aliases_.is_shared_outside(value);
    };
    if (results.empty() || !std::ranges::all_of(results, fits)) return std::nullopt;
    auto call = node.target == attention_target
                    ? split_attention(node, cut)
                    : split_call(graph_, node, std::vector(results.size(), cut), share_);
    const auto has_equal_parts = [](const auto& entry) {
      const auto& parts = entry.second.parts;
      return std::ranges::count(parts, parts[0]) == std::ssize(parts);
    };
    return call && std::ranges::all_of(call->sliced, has_equal_parts) ? call : std::nullopt;
  }

  void accept(size_t index, SplitCall call, const Cut& cut) {
    for (const ValueId value : results_of(graph_.nodes[index])) cuts_[value.index] = cut;
    plan_.steps.emplace(index, std::pair(std::move(call), cut));
  }

  void follow_back(size_t index) {
    const Node& node = graph_.nodes[index];
    std::optional<Cut> cut;
    for (const ValueId value : results_of(node)) {
      if (wanted_.contains(value.index)) cut = wanted_.at(value.index);
    }
    if (count_queries(graph_, flow_, index) == share_.of)
      cut = Cut{std::ssize(graph_.sizes_of(node.outputs[0]).value_or(std::vector<int64_t>())) - 2,
                {share_.of}};
    auto call = cut ? split(node, *cut) : std::nullopt;
    if (!cut || !call) return;
    wanted_.insert(call->sliced.begin(), call->sliced.end());
    accept(index, std::move(*call), *cut);
  }

  // Tries each cut of the result for one that takes an operand as it is.
  void follow_forward(size_t index) {
    const Node& node = graph_.nodes[index];
    const auto results = results_of(node);
    const auto is_at_hand = [&](const auto& entry) {
      return cuts_.contains(entry.first) && cuts_.at(entry.first) == entry.second;
    };
    const auto sizes = results.empty() ? std::nullopt : graph_.values[results[0].index].sizes;
    for (int64_t dim = 0; sizes && dim < std::ssize(*sizes); ++dim) {
      const int64_t size = (*sizes)[dim];
      for (int64_t parts = 1; size % share_.of == 0 && parts <= size / share_.of; ++parts) {
        if (size / share_.of % parts != 0) continue;
        const Cut cut{dim, std::vector(parts, size / parts)};
        auto call = split(node, cut);
        if (call && std::ranges::any_of(call->sliced, is_at_hand))
          return accept(index, std::move(*call), cut);
      }
    }
  }

  const Graph& graph_;
  const DataFlow& flow_;
  Aliases aliases_;
  SequencePlan& plan_;
  Share share_;
  std::set<size_t> pinned_;
  /// By value: how a later call wants it cut, and how it is.
  std::map<size_t, Cut> wanted_;
  std::map<size_t, Cut> cuts_;
};

}  // namespace

std::optional<SequencePlan> plan_sequence(const Graph& graph,
                                          const std::shared_ptr<const TensorGroup>& group) {
  const DataFlow flow(graph);
  int64_t length = 0;
  for (size_t index = 0; index < graph.nodes.size(); ++index)
    length = std::max(length, count_queries(graph, flow, index));
  if (length < int64_t{2} * group->size) return std::nullopt;
  SequencePlan plan{.positions = std::make_shared<const Positions>(group, length)};
  SequencePlanner(graph, flow, plan).run();
  return plan.steps.empty() ? std::nullopt : std::optional(std::move(plan));
}

}  // namespace accel::detail
