// What `train()` and `eval()` mean for a graph, in which the mode of its recording is built in.
#pragma once

#include <optional>
#include <span>

#include "graph/graph.hpp"

namespace accel::detail {

/// Describes a dropout or a normalisation that was recorded in evaluation mode, if there is one.
std::optional<std::string> find_lost_training(const Graph& graph);

struct EvaluationGraph {
  Graph graph;
  /// Describes a random draw or a buffer's update that is left. The model may not make it in
  /// evaluation mode, as with stochastic depth, but the graph cannot tell.
  std::optional<std::string> doubt{};
};

/// A pass that switches off dropout, and makes normalisations use their running statistics.
/// `buffers` has a name for each of the graph's inputs that is a buffer, and is empty for the
/// others.
EvaluationGraph for_evaluation(const Graph& graph, std::span<const std::string> buffers);

}  // namespace accel::detail
