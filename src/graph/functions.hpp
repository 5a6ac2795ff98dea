// The targets in a graph that exist only in Python: arithmetic on sizes, control flow, and regions
// with their own gradient or autocast mode.
#pragma once

#include "graph/interpreter.hpp"

namespace accel::detail {

bool is_function(std::string_view target);

/// `node` must outlive the result. Throws `Error` if its arguments do not fit.
Interpreter::Call bind_function(const Node& node, const Retargeting& target,
                                std::span<const std::string> trusted_namespaces);

}  // namespace accel::detail
