// Loops over one row of float32 values. Arrays that are written overlap no others.
#pragma once

#include <cstdint>

namespace accel::detail {

/// The terms of a row's log-sum-exp, which would lose digits if they were added.
struct SoftmaxTerms {
  float largest = 0;
  float log_sum = 0;
};
SoftmaxTerms softmax_terms(const float* logits, int64_t count);
/// Writes `factor * softmax(logits)`.
void scaled_softmax(const float* logits, SoftmaxTerms terms, float factor, float* result,
                    int64_t count);

/// A row's normalised values are `(x - mean) * scale`.
struct RowMoments {
  float mean = 0;
  float scale = 0;
};
struct RowNorm {
  int64_t count = 0;
  const float* weight = nullptr;
  /// Layer norm subtracts the mean, and RMS norm does not.
  bool centres = false;

  /// `bias` may be null.
  RowMoments forward(const float* x, const float* bias, float eps, float* result) const;
  /// Writes `x_gradient`, and adds to the `2 * count` `sums`: the weight's gradient, then the
  /// bias's.
  void backward(const float* x, RowMoments moments, const float* gradient, float* x_gradient,
                float* sums) const;
};

/// Writes `silu(gate) * up`.
void gate_forward(const float* gate, const float* up, float* result, int64_t count);
void gate_backward(const float* gate, const float* up, const float* gradient, float* gate_gradient,
                   float* up_gradient, int64_t count);

enum class Gelu : std::uint8_t { Exact, Tanh };
void gelu_forward(Gelu form, const float* x, float* result, int64_t count);
void gelu_backward(Gelu form, const float* x, const float* gradient, float* result, int64_t count);

/// Writes `x * cos + cat(-x[half:], x[:half]) * sin`, for rows of `2 * half` values.
void rotate_forward(const float* x, const float* cos, const float* sin, float* result,
                    int64_t half);
void rotate_backward(const float* gradient, const float* cos, const float* sin, float* result,
                     int64_t half);

}  // namespace accel::detail
