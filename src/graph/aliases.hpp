#pragma once

#include <optional>

#include "graph/graph.hpp"

namespace accel::detail {

/// Which of a graph's values may share memory, and which of that memory is written.
struct Aliases {
  explicit Aliases(const Graph& graph);

  [[nodiscard]] bool is_written(ValueId value) const {
    return last_writes[owners[value.index]].has_value();
  }

  /// Whether the caller has another input or output in the memory of this one.
  [[nodiscard]] bool is_shared_outside(ValueId value) const {
    return outside_holders[owners[value.index]] > 1;
  }

  /// For each value, the index of the first value in its memory.
  std::vector<size_t> owners;
  /// For each owner: whether an operator makes a view of it, and the last node that writes to it.
  std::vector<bool> is_viewed;
  std::vector<std::optional<size_t>> last_writes;
  /// For each owner, the graph's inputs and outputs in its memory.
  std::vector<int> outside_holders;

 private:
  void add(const Node& node, size_t index);
};

}  // namespace accel::detail
