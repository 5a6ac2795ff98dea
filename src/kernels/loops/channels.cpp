#include "kernels/loops/channels.hpp"

#include <limits>

#include "kernels/loops/simd.hpp"

namespace accel::detail {
namespace {

// `step` gets an element's index and its channel.
template <typename Step>
void for_each_element(const ChannelRows& part, const Step& step) {
  vectorised([step, rows = part.rows, channels = part.channels] {
    for (int64_t first = 0; first < rows * channels; first += channels)
      for_each_lane(channels, [=](int64_t channel) { step(first + channel, channel); });
  });
}

}  // namespace

void ChannelRows::moments(float* found) const {
  float* squares = found + channels;
  std::fill_n(found, 2 * channels, 0);
  // Counting from the first row keeps the digits of values that lie far from zero.
  for_each_element(*this, [=, x = x](int64_t index, int64_t channel) {
    found[channel] += x[index] - x[channel];
  });
  for (int64_t channel = 0; channel < channels; ++channel)
    found[channel] = x[channel] + (found[channel] / static_cast<float>(rows));
  for_each_element(*this, [=, x = x](int64_t index, int64_t channel) {
    const float distance = x[index] - found[channel];
    squares[channel] += distance * distance;
  });
}

void ChannelRows::normalise(const float* mean, const float* scale, const float* bias,
                            const float* residual, bool rectifies, float* result) const {
  const float least = rectifies ? 0 : -std::numeric_limits<float>::infinity();
  const auto run = [&](auto added) {
    for_each_element(*this, [=, x = x](int64_t index, int64_t channel) {
      const float value =
          ((x[index] - mean[channel]) * scale[channel]) + bias[channel] + added(index);
      result[index] = value < least ? least : value;
    });
  };
  residual != nullptr ? run([=](int64_t index) { return residual[index]; })
                      : run([](int64_t /*index*/) { return -0.0F; });
}

void ChannelRows::sum_gradient(const float* mean, const float* gradient, const float* rectified,
                               float* passed, float* sums) const {
  float* products = sums + channels;
  const auto run = [&](auto is_blocked) {
    for_each_element(*this, [=, x = x](int64_t index, int64_t channel) {
      const float given = gradient[index];
      const float value = is_blocked(index) ? 0 : given;
      passed[index] = value;
      sums[channel] += value;
      products[channel] += value * (x[index] - mean[channel]);
    });
  };
  rectified != nullptr ? run([=](int64_t index) { return rectified[index] <= 0; })
                       : run([](int64_t /*index*/) { return false; });
}

void ChannelRows::spread_gradient(const float* mean, const float* scale, const float* offset,
                                  const float* slope, const float* passed, float* result) const {
  for_each_element(*this, [=, x = x](int64_t index, int64_t channel) {
    result[index] =
        (passed[index] - offset[channel] - ((x[index] - mean[channel]) * slope[channel])) *
        scale[channel];
  });
}

}  // namespace accel::detail
