// Collectives on tensors of which each rank owns a part: `even_part` of its elements. A whole list
// travels as one stream, so small tensors cost no message of their own. All ranks name the same
// device, through which it travels. If that is a GPU, the tensors may also be in host memory.
#pragma once

#include <span>

#include "comm/communicator.hpp"

namespace accel::detail {

/// Both tensors are vectors.
struct PartedTensor {
  int64_t elements = 0;
  /// The type in which it travels, and that of `whole`.
  at::ScalarType dtype = at::kFloat;
  at::Tensor part;
  at::Tensor whole;
  /// For `reduce_parts`: whether to add to `part` rather than overwrite it.
  bool accumulates = false;
};

/// Fills each `whole` from the ranks' parts. A rank that leaves it undefined only sends. `part` may
/// be a view of `whole`.
void gather_parts(Communicator& ranks, std::span<const PartedTensor> tensors, c10::Device device);

/// Gives each `part` the mean over the ranks of its elements of `whole`. An undefined `whole`
/// counts as zeros. The order of the sum is fixed, and 16-bit values are added up in float32.
void reduce_parts(Communicator& ranks, std::span<const PartedTensor> tensors, c10::Device device);

}  // namespace accel::detail
