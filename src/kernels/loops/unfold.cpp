#include "kernels/loops/images.hpp"

namespace accel::detail {
namespace {

// Calls `visit(window, pixel)` with the offsets of channel 0, for each element of each window.
// `pixel` is negative in the padding.
template <typename Visit>
void for_each_tap(const Unfolding& shape, const Visit& visit) {
  const auto [height, width, channels] = shape.image;
  for (int64_t row = 0; row < shape.rows(); ++row) {
    const int64_t top = (row / shape.output[1] * shape.stride[0]) - shape.padding[0];
    const int64_t left = (row % shape.output[1] * shape.stride[1]) - shape.padding[1];
    int64_t window = row * shape.columns();
    for (int64_t y = top; y < top + shape.filter[0]; ++y) {
      for (int64_t x = left; x < left + shape.filter[1]; ++x) {
        const bool is_inside = y >= 0 && y < height && x >= 0 && x < width;
        visit(window++, is_inside ? ((y * width) + x) * channels : -1);
      }
    }
  }
}

}  // namespace

void Unfolding::unfold(const float* pixels, float* windows) const {
  for_each_tap(*this, [=, channels = image.channels, taps = filter[0] * filter[1]](int64_t window,
                                                                                   int64_t pixel) {
    for (int64_t channel = 0; channel < channels; ++channel)
      windows[window + (channel * taps)] = pixel < 0 ? 0 : pixels[pixel + channel];
  });
}

void Unfolding::fold(const float* windows, float* pixels) const {
  for_each_tap(*this, [=, channels = image.channels, taps = filter[0] * filter[1]](int64_t window,
                                                                                   int64_t pixel) {
    if (pixel < 0) return;
    for (int64_t channel = 0; channel < channels; ++channel)
      pixels[pixel + channel] += windows[window + (channel * taps)];
  });
}

}  // namespace accel::detail
