#pragma once

#include <c10/util/FunctionRef.h>

#include <functional>
#include <span>

#include "graph/operators.hpp"

namespace accel::detail {

using Values = std::vector<c10::IValue>;

/// Runs a graph through the dispatcher, so autograd, autocast and sharding see ordinary calls. Each
/// value is freed after its last use. Any number of threads may call it.
class Interpreter {
 public:
  /// Throws `Error` that names each operator that is missing or not allowed, or one that gets
  /// arguments which do not fit.
  Interpreter(std::shared_ptr<const Graph> graph, Retargeting target,
              std::span<const std::string> trusted_namespaces);

  [[nodiscard]] const Retargeting& target() const { return target_; }
  [[nodiscard]] const Graph& graph() const { return *graph_; }
  /// Shows each node's results to `observe`, if that is given.
  [[nodiscard]] Values run(Values inputs,
                           c10::function_ref<void(const Values&)> observe = {}) const;

  /// Makes a node's results out of its graph's values.
  using Call = std::function<Values(std::span<const c10::IValue>)>;

 private:
  struct Step {
    Call call;
    std::vector<size_t> freed{};
  };

  std::shared_ptr<const Graph> graph_;
  Retargeting target_;
  std::vector<Step> steps_;
};

}  // namespace accel::detail
