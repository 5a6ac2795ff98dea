#pragma once

#include <ATen/core/Tensor.h>

#include <string>

#include "base/integers.hpp"

namespace accel::detail {

/// A sharded weight's shape, and the part of it that this rank holds.
struct ShardLayout {
  ShardLayout(std::string weight_name, const at::Tensor& weight, int rank, int ranks);

  /// Uninitialised.
  [[nodiscard]] at::Tensor make_whole(c10::Device device) const;
  /// This rank's elements of a tensor of the weight's shape. A view, unless its order differs.
  [[nodiscard]] at::Tensor part_of(const at::Tensor& whole) const;
  /// All its elements in the weight's order, likewise.
  [[nodiscard]] at::Tensor flatten(const at::Tensor& whole) const;

  std::string name;
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;
  /// That of the exact values.
  at::ScalarType dtype;
  int64_t elements;
  /// Counted in memory order.
  Range part;
};

}  // namespace accel::detail
