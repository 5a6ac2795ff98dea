// The passes of `compile`.
#pragma once

#include "graph/graph.hpp"

namespace accel::detail {

/// Replaces each RMS norm, gated SiLU, rotary embedding and tanh form of GELU that is written out
/// in single operators, and each BatchNorm with its residual and ReLU, with one "accel::" function.
/// Its first argument is a subgraph of those operators, which runs for operands that the kernel
/// does not take.
Graph fuse_operators(const Graph& graph);

/// Gives each 2-D convolution its images with channels last, a layout that the operators after it
/// keep. Changes nothing if the graph could tell the difference, as by writing through a view.
Graph prefer_channels_last(const Graph& graph);

/// Turns each slice of a whole dim into an alias, whose backward copies nothing.
Graph drop_whole_slices(const Graph& graph);

inline Graph compiled(const Graph& graph) {
  return prefer_channels_last(fuse_operators(drop_whole_slices(graph)));
}

}  // namespace accel::detail
