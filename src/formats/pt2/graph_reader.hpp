// The JSON of a graph in a `.pt2` file, as `torch/_export/serde/schema.py` defines it. Everything
// here throws `Malformed`, or nlohmann's errors for a missing or mistyped field.
#pragma once

#include <map>

#include "formats/json.hpp"
#include "graph/graph.hpp"

namespace accel::detail {

/// A module's class, such as "torch.nn.modules.linear.Linear", by its path.
using ModuleClasses = std::map<std::string, std::string>;

/// Adds the modules that the nodes name to `classes`. An input that is a constant becomes a value
/// that nothing uses. Checks on a tensor's dtype and device are dropped, since both may change.
Graph read_graph(const Json& graph, ModuleClasses& classes);

/// The name of a dtype, which the schema gives a number of its own.
std::string dtype_named_by(const Json& number);

/// The one entry of a union.
std::pair<std::string, const Json&> chosen_in(const Json& choice);

}  // namespace accel::detail
