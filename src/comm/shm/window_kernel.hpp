// The arithmetic of the shared-window transport, on raw memory.
#pragma once

#include <c10/core/ScalarType.h>

#include <cstddef>

#include "base/integers.hpp"
#include "comm/communicator.hpp"

namespace accel::detail {

/// One chunk of memory per local rank, `stride` bytes apart.
struct SharedWindow {
  std::byte* first = nullptr;
  int64_t stride = 0;
  int parts = 0;
  at::ScalarType dtype = at::kByte;

  [[nodiscard]] std::byte* at(int part, int64_t element) const {
    return first + (part * stride) + (element * static_cast<int64_t>(c10::elementSize(dtype)));
  }
};

/// Combines `elements` of all parts into part `target`, and multiplies floating ones by `factor`.
/// `Mean` counts as `Sum`. Parts are taken in rank order, so a result does not depend on the rank
/// that computes it.
void combine_parts(const SharedWindow& window, Range elements, ReduceOp op, double factor,
                   int target);

/// Reduces the rows of a contiguous matrix in host memory into its first.
void combine_rows(const at::Tensor& rows, ReduceOp op);

/// Copies `elements` of part `source` to all other parts.
void spread_part(const SharedWindow& window, Range elements, int source);

}  // namespace accel::detail
