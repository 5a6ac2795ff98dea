// The product of two float32 matrices, tuned for cores with AVX2 and 512 KiB of second-level cache.
#pragma once

#include <cstdint>

#include "base/integers.hpp"

namespace accel::detail {

/// One of the two strides must be 1.
struct MatrixView {
  const float* first = nullptr;
  int64_t row_stride = 0;
  int64_t column_stride = 0;

  [[nodiscard, gnu::always_inline]] const float* at(int64_t row, int64_t column) const {
    return first + (row * row_stride) + (column * column_stride);
  }
  [[nodiscard]] MatrixView from(int64_t row, int64_t column) const {
    return {.first = at(row, column), .row_stride = row_stride, .column_stride = column_stride};
  }
};

/// `result = left @ right + bias`. Each element is summed in an order that depends only on `inner`,
/// so a product that threads divide by rows or columns gives the same bits.
struct MatrixProduct {
  int64_t rows = 0, inner = 0, columns = 0;
  MatrixView left{}, right{};
  /// One value for each column, or null.
  const float* bias = nullptr;
  float* result = nullptr;
  int64_t result_stride = 0;

  [[nodiscard]] MatrixProduct part(Range own_rows, Range own_columns) const;
  /// Runs on this thread. No size may be 0.
  void compute() const;
};

}  // namespace accel::detail
