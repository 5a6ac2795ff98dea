// From a node's target and constants to the dispatcher's operators and values.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <optional>
#include <span>

#include "graph/graph.hpp"

namespace accel::detail {

/// Nothing if the dispatcher has no such operator.
std::optional<c10::OperatorHandle> find_operator(std::string_view target);

/// Whether a graph from a file may call it. That holds for ATen's operators, except those that
/// reach outside their tensors, and for those of the `trusted` namespaces.
bool is_allowed(const c10::OperatorHandle& handle, std::span<const std::string> trusted);

/// Whether it calls a random operator, unless that is a dropout which is switched off.
bool draws_numbers(const Node& node);

/// Takes a name such as "float32".
at::ScalarType dtype_named(std::string_view name);

/// Where a graph runs, as opposed to where it was recorded.
struct Retargeting {
  std::string recorded_device;
  c10::Device device = c10::kCPU;
  /// The dtype that the weights had, and the one that they have.
  at::ScalarType recorded_dtype = at::kFloat;
  at::ScalarType dtype = at::kFloat;

  bool operator==(const Retargeting&) const = default;

  /// Recorded casts then stay, since some keep a norm or an angle in float32 on purpose.
  [[nodiscard]] bool narrows() const {
    return dtype != recorded_dtype && c10::elementSize(dtype) <= c10::elementSize(recorded_dtype);
  }
};

inline bool is_floating(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().defined() && value.toTensor().is_floating_point();
}

/// The `IValue` of any argument but a subgraph. A list is a generic one.
c10::IValue resolve(const Argument& argument, std::span<const c10::IValue> values,
                    const Retargeting& target);

/// Converts a value as Python's bindings would for an argument of this type: a number to a tensor,
/// an integer to a float, or one size to a list of `length`. Throws if it does not fit.
c10::IValue convert(c10::IValue value, const c10::TypePtr& type, int32_t length);

}  // namespace accel::detail
