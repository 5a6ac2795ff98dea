// Tensor parallelism as a pass over a graph. From each linear layer it follows the input's last dim
// backward, by the rules in split_rules.hpp. If that reaches other linear layers, those are cut by
// columns and this one by rows. Where no rule applies a value stays whole, so rules only add speed.
#pragma once

#include <set>

#include "config/settings.hpp"
#include "parallel/tensor/split_rules.hpp"

namespace accel::detail {

struct TensorGroup;

struct CutRequest {
  int64_t ranks = 1;
  /// The names of the weights that may be cut, by their value's index.
  std::map<size_t, std::string> weights{};
  /// By module. The others are `Automatic`.
  std::map<std::string, CutStyle> styles{};
  bool cuts_vocabulary = true;
  /// Whether a cross-entropy in the graph takes each rank's slice of the logits.
  bool cuts_loss = true;
  /// The weights whose layout another graph of the same model has decided, and their cuts.
  std::set<std::string> decided{};
  std::map<std::string, Cut> decided_cuts{};
};

struct GraphCuts {
  /// What follows a call on slices.
  enum class Ending : std::uint8_t {
    Nothing,
    Sum,     ///< Of a layer that is cut by rows, before its bias.
    Gather,  ///< Of the last dim.
    LookUp,  ///< The call is an embedding, of which each rank has some rows.
    Loss,    ///< The call is a cross-entropy, of which each rank has some classes.
  };
  struct Step {
    SplitCall call;
    Ending ending{};
    Argument bias{};
  };

  /// By the weight's name.
  std::map<std::string, Cut> cuts;
  /// Why a linear layer's or an embedding's weight stays whole.
  std::map<std::string, std::string> reasons;
  /// By the node's index.
  std::map<size_t, Step> steps;
  /// The cut of each value that a rank has only a slice of.
  std::map<size_t, Cut> slices;
};

/// Does not communicate. Throws `Error` for a style that cannot be followed.
GraphCuts plan_graph_cuts(const Graph& graph, const CutRequest& request);

/// The graph that one rank runs. It has the same inputs and outputs, but takes slices of the
/// weights that are cut.
Graph add_exchanges(const Graph& graph, const GraphCuts& plan,
                    const std::shared_ptr<const TensorGroup>& group);

}  // namespace accel::detail
