// The targets in a graph that are not the dispatcher's: arithmetic on sizes, control flow, regions
// with their own gradient or autocast mode, and what compiling adds.
#pragma once

#include "graph/interpreter.hpp"

namespace accel::detail {

/// Code that a pass has put into a graph, as one argument of a node. It gets the others.
struct Closure {
  std::function<at::Tensor(const Values&)> call;
};

bool is_function(std::string_view target);

/// `node` must outlive the result. Throws `Error` if its arguments do not fit.
Interpreter::Call bind_function(const Node& node, const Retargeting& target,
                                std::span<const std::string> trusted_namespaces);

}  // namespace accel::detail
