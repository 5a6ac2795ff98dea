// Context parallelism as a pass over a graph with fixed sizes. From each attention it follows the
// queries' positions backward and forward, by the rules in split_rules.hpp. Where no rule applies
// the sequence is gathered, so rules only save time and memory.
#pragma once

#include "parallel/sequence/attention.hpp"
#include "parallel/tensor/split_rules.hpp"

namespace accel::detail {

struct SequencePlan {
  std::shared_ptr<const Positions> positions;
  /// The calls on a rank's own positions, by the node's index, and the cut of their results.
  std::map<size_t, std::pair<SplitCall, Cut>> steps{};
};

/// Does not communicate. Nothing if no attention has two queries for each rank.
std::optional<SequencePlan> plan_sequence(const Graph& graph,
                                          const std::shared_ptr<const TensorGroup>& group);

/// The graph that one rank runs. Its inputs and outputs are whole.
Graph divide_sequence(const Graph& graph, const SequencePlan& plan, AttentionExchange exchange);

}  // namespace accel::detail
