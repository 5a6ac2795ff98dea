// All-gather and reduce-scatter for lists of sharded tensors. A rank's part is `even_part` of a
// tensor's elements. The whole list travels together, so small tensors cost no message of their
// own. All ranks pass the same `device` to communicate on; with a GPU, the tensors may still be in
// host memory, which the host must then leave alone until it has waited for the current stream.
#pragma once

#include <span>

#include "comm/communicator.hpp"

namespace accel::detail {

/// A flattened tensor of `elements` values, and this rank's shard of it.
struct PartedTensor {
  int64_t elements = 0;
  /// The dtype of `whole`, and of the messages.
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
/// counts as zeros, and a rank that leaves `part` undefined only sends. The order of the sum is
/// fixed, and 16-bit values are added up in float32.
void reduce_parts(Communicator& ranks, std::span<const PartedTensor> tensors, c10::Device device);

}  // namespace accel::detail
