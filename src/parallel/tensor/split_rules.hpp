// How an operator can run on the slices of its operands, so that each rank gets a slice of its
// result.
#pragma once

#include <map>
#include <span>

#include "graph/aliases.hpp"
#include "weights/layout.hpp"

namespace accel::detail {

struct SplitCall {
  /// With the sizes of a slice.
  Node node;
  /// The values that it takes as slices, by their index. It takes the others whole.
  std::map<size_t, Cut> sliced{};
  /// The range of the cut dim that it reads. Outside that, the cut may have further parts.
  Range window{.end = INT64_MAX};
};

/// Each part of a cut is made of `of` equal pieces, and this rank has `own` of them.
struct Share {
  int64_t of = 1;
  int64_t own = 1;

  [[nodiscard]] int64_t in(int64_t size) const { return size / of * own; }
};

/// `results` has a cut for each value that the node makes. Returns nothing if no rule applies.
std::optional<SplitCall> split_call(const Graph& graph, const Node& node,
                                    std::span<const Cut> results, Share share);

/// Completes a `SplitCall`'s node for one rank. A slice may have other strides than the whole had,
/// and needs random numbers of its own.
void adapt_to_slices(Node& node, const Aliases& aliases, int rank);

/// Whether the node only reads a size that no cut changes.
bool reads_dynamic_size(const Graph& graph, const Node& node);

}  // namespace accel::detail
