// Passes that give a traced graph what the other passes expect of an exported one.
#pragma once

#include <set>

#include "trace/trace.hpp"

namespace accel::detail {

/// C++ modules have no hooks, so a node gets the module whose state it reads. Between two such
/// nodes the module changes where the fewest elements are alive.
Graph with_modules(Graph graph);

/// For each region, the innermost module that holds all the state that it reads. `graph` has its
/// modules.
std::set<std::string> modules_of_regions(const Graph& graph,
                                         std::span<const std::pair<size_t, size_t>> regions);

/// Turns what `torch::nn::Linear` calls into "aten::linear", and arithmetic with a number into the
/// operators that Python calls.
Graph with_python_operators(Graph graph);

/// Leaves out the calls that have no effect, and whose results nothing uses.
Graph without_unused_calls(Graph graph);

}  // namespace accel::detail
