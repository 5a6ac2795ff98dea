#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

#include "comm/communicator.hpp"

namespace accel::detail {

/// Where a weight is along the mesh's pipeline and tensor axes. Sharding divides further what a
/// rank holds by this record, which is called its slice.
struct Placement {
  /// Of the whole. A dim that is cut is the outermost in memory, so a slice has the same strides,
  /// and is one run of the whole's memory for each of `parts`.
  std::vector<int64_t> sizes{};
  std::vector<int64_t> strides{};
  at::ScalarType dtype{};
  std::optional<int64_t> cut_dim{};
  /// They add up to the size of that dim, and each is divided evenly.
  std::vector<int64_t> parts{};
  /// The pipeline ranks that hold it, in ascending order.
  std::vector<int> holders{};

  int tensor_size = 1;
  int tensor_rank = 0;
  int pipeline_rank = 0;

  [[nodiscard]] bool is_on(int rank_in_pipeline) const;
  [[nodiscard]] bool is_here() const { return is_on(pipeline_rank); }
  /// Whether this is the first of the ranks along those axes that hold the same values.
  [[nodiscard]] bool is_first_copy() const;
  /// 0 if it is not here.
  [[nodiscard]] int64_t slice_elements() const;
  /// Where some elements of a tensor rank's slice lie in the whole's memory.
  [[nodiscard]] std::vector<Range> runs(int of_tensor_rank, Range elements) const;

  /// A copy of this rank's slice of a tensor of the whole's shape.
  [[nodiscard]] at::Tensor slice_of(const at::Tensor& whole) const;
  /// Collective along both axes, which `ranks` spans. From each rank's slice to the whole, both as
  /// vectors in memory order. `whole` is in host memory, and undefined on a rank that only helps.
  void assemble(Communicator& ranks, const at::Tensor& slice, const at::Tensor& whole) const;

 private:
  [[nodiscard]] int64_t held_elements() const;
};

}  // namespace accel::detail
