// BatchNorm's loops over some rows of a float32 matrix that has a column for each channel.
#pragma once

#include <cstdint>

namespace accel::detail {

struct ChannelRows {
  int64_t rows = 0;
  int64_t channels = 0;
  const float* x = nullptr;

  /// Writes each channel's mean, and then each one's sum of squared distances from that.
  void moments(float* found) const;
  /// Writes `(x - mean) * scale + bias + residual`, maybe after a ReLU. `residual` may be null.
  void normalise(const float* mean, const float* scale, const float* bias, const float* residual,
                 bool rectifies, float* result) const;
  /// Writes `gradient` to `passed`, but 0 where a ReLU's result, which may be null, is 0. Adds each
  /// channel's sum of `passed` to `sums`, and after those its sum of `passed * (x - mean)`.
  void sum_gradient(const float* mean, const float* gradient, const float* rectified, float* passed,
                    float* sums) const;
  /// Writes `(passed - offset - (x - mean) * slope) * scale`. `passed` may be `result`.
  void spread_gradient(const float* mean, const float* scale, const float* offset,
                       const float* slope, const float* passed, float* result) const;
};

}  // namespace accel::detail
