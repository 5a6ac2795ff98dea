// Taking a graph apart: into pipeline stages, and into regions that are recomputed.
#pragma once

#include <map>
#include <set>
#include <span>

#include "graph/graph.hpp"

namespace accel::detail {

/// Whether `path` is the module `outer`, or lies inside it.
bool is_inside(std::string_view path, std::string_view outer);

/// Some nodes as a graph of their own. Nothing if they use a value that is none of `inputs`.
std::optional<Graph> subgraph_of(const Graph& graph, std::span<const size_t> nodes,
                                 std::span<const ValueId> inputs, std::vector<Argument> outputs);

/// The outermost modules that have submodules, and a numbered sibling of the same class, such as
/// "layers.0" and "layers.1". `classes` has each module's class by its path.
std::set<std::string> find_repeated_blocks(const std::map<std::string, std::string>& classes);

/// Replaces each call of one of these modules with an "accel::recompute" function. Its arguments
/// are a subgraph and that graph's inputs, with the count of those that are no state before them.
/// A call stays as it is if a write could be lost.
Graph recompute_modules(const Graph& graph, const std::set<std::string>& modules);

/// A module at whose first call a graph can be cut, and the elements of the state that is used
/// from there up to the next such place. The first has no name.
struct Segment {
  std::string module;
  int64_t elements = 0;
};

/// Each segment uses some state. None begins inside one of `blocks`.
std::vector<Segment> find_segments(const Graph& graph, const std::set<std::string>& blocks);

/// Cuts a graph before the first call of each module. The first stage has the graph's inputs, and
/// the last its first output. The others take its state, and then the previous stage's outputs.
/// Throws `Error` if a module is not called, or not in this order, or if a write could be lost.
std::vector<Graph> split_into_stages(const Graph& graph, std::span<const std::string> modules);

}  // namespace accel::detail
