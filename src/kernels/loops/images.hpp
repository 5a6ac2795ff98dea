// Loops that turn a convolution into matrix products. Images are float32, with channels last.
#pragma once

#include <array>
#include <cstdint>

namespace accel::detail {

struct ImageShape {
  int64_t height = 0;
  int64_t width = 0;
  int64_t channels = 0;

  [[nodiscard]] int64_t size() const { return height * width * channels; }
};

/// `torch.nn.functional.unfold` of one image: a row for each output pixel, which holds its window
/// in the order of a filter's elements. Pairs give the height first.
struct Unfolding {
  using Pair = std::array<int64_t, 2>;
  ImageShape image;
  Pair output{}, filter{}, stride{}, padding{};

  [[nodiscard]] int64_t rows() const { return output[0] * output[1]; }
  [[nodiscard]] int64_t columns() const { return image.channels * filter[0] * filter[1]; }
  void unfold(const float* pixels, float* windows) const;
  /// The gradient of `unfold`, which is added to `pixels`.
  void fold(const float* windows, float* pixels) const;
};

/// Winograd's F(4x4, 3x3), from Lavin and Gray, "Fast Algorithms for Convolutional Neural
/// Networks". It gets a tile of 4 x 4 outputs from 36 products in place of 144. `spread` turns a
/// tile or a filter into 36 points, and `collect` is its transpose. Point `p` lies `p * pitch`
/// floats after point 0.
namespace winograd {

inline constexpr int64_t points = 36;
inline constexpr int64_t tile = 4;
/// The number of channels must be a multiple of this.
inline constexpr int64_t lanes = 16;

/// An input's tiles are 6 x 6 and overlap, with a padding of 1. An output's are 4 x 4.
enum class Side : std::uint8_t { Input, Output };

inline int64_t count_tiles(const ImageShape& image) {
  return ((image.height + tile - 1) / tile) * ((image.width + tile - 1) / tile);
}

/// Each point is a matrix of tiles by channels.
void spread(Side side, const ImageShape& image, const float* pixels, float* values, int64_t pitch);
/// Adds to an input's pixels, and overwrites an output's.
void collect(Side side, const ImageShape& image, const float* values, int64_t pitch, float* pixels);

/// Each point is an array of `count` filters, which is a multiple of `lanes`.
void spread_filters(const float* filters, int64_t count, float* values, int64_t pitch);
void collect_filters(const float* values, int64_t pitch, int64_t count, float* filters);

}  // namespace winograd
}  // namespace accel::detail
