// Finding a formula among a graph's nodes, from its result back to its operands.
#pragma once

#include <optional>
#include <set>

#include "graph/graph.hpp"

namespace accel::detail {

/// For each of a graph's values: the index of the node that makes it, and those that use it. An
/// output of the graph counts as a use by the index after the last node's.
struct DataFlow {
  explicit DataFlow(const Graph& graph);

  std::vector<std::optional<size_t>> makers;
  std::vector<std::vector<size_t>> users;
};

/// One attempt to match. It collects the nodes that `Term::made_by` has found.
struct PatternMatch {
  const Graph& graph;
  const DataFlow& flow;
  std::set<size_t> nodes{};
};

/// An argument in a formula, or nothing once a step has failed, so that steps can be chained.
class Term {
 public:
  Term(PatternMatch& match, const Argument* argument) : match_(&match), argument_(argument) {}

  /// The call of `target` that makes this value, behind any casts to float32. An `alpha` must be 1.
  /// A sum or a ReLU may be in place, on a BatchNorm's result that nothing else uses.
  [[nodiscard]] Term made_by(std::string_view target) const;
  /// An argument of a call that `made_by` has found, or an item of a list.
  [[nodiscard]] Term operator[](const char* name) const;
  [[nodiscard]] Term item(size_t index, size_t of) const;

  /// Whether the call is found, and leaves this argument out.
  [[nodiscard]] bool lacks(const char* name) const;
  [[nodiscard]] std::optional<double> number() const;
  [[nodiscard]] std::optional<ValueId> value() const;
  [[nodiscard]] bool is_same_value(const Term& other) const;
  /// The argument itself, or null.
  [[nodiscard]] const Argument* argument() const { return argument_; }

 private:
  PatternMatch* match_;
  const Argument* argument_;
  const Node* call_ = nullptr;
};

}  // namespace accel::detail
