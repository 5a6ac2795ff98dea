// Rounding to integers and back, with the arithmetic and the gradient of torchao's.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

namespace accel::detail {

/// Replaces maxima over a slice by those over the whole, in place.
using WidenMaxima = std::function<void(const at::Tensor&)>;

struct Rounding {
  /// They broadcast against the values.
  at::Tensor scale;
  at::Tensor zero_point;
  int64_t bits = 8;

  /// In a floating dtype. They may lie outside the range of `bits`, until they are `clamped`.
  [[nodiscard]] at::Tensor integers(const at::Tensor& values) const;
  [[nodiscard]] at::Tensor clamped(const at::Tensor& integers) const;
  /// The values that those stand for. The gradient is 1, or 0 where they were clamped.
  [[nodiscard]] at::Tensor rounded(const at::Tensor& values) const;
};

/// Symmetric, with one scale over `dims`.
Rounding rounding_of_weight(const at::Tensor& weight, at::IntArrayRef dims, int64_t bits,
                            const WidenMaxima& widen = nullptr);
/// Asymmetric, with one scale for each vector along the last dim, so no sample affects another.
Rounding rounding_of_input(const at::Tensor& input, int64_t bits, const WidenMaxima& widen);

}  // namespace accel::detail
