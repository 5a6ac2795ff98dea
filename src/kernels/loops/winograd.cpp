#include <cstddef>

#include "kernels/loops/images.hpp"
#include "kernels/loops/simd.hpp"

namespace accel::detail::winograd {
namespace {

template <size_t Rows, size_t Columns, typename Element = float>
using Matrix = std::array<std::array<Element, Columns>, Rows>;

// The paper's B transposed, A and G.
constexpr Matrix<6, 6> for_input{{{4, 0, -5, 0, 1, 0},
                                  {0, -4, -4, 1, 1, 0},
                                  {0, 4, -4, -1, 1, 0},
                                  {0, -2, -1, 2, 1, 0},
                                  {0, 2, -1, -2, 1, 0},
                                  {0, 4, 0, -5, 0, 1}}};
constexpr Matrix<6, 4> for_output{
    {{1, 0, 0, 0}, {1, 1, 1, 1}, {1, -1, 1, -1}, {1, 2, 4, 8}, {1, -2, 4, -8}, {0, 0, 0, 1}}};
constexpr Matrix<6, 3> for_filter{{{1.0F / 4, 0, 0},
                                   {-1.0F / 6, -1.0F / 6, -1.0F / 6},
                                   {-1.0F / 6, 1.0F / 6, -1.0F / 6},
                                   {1.0F / 24, 1.0F / 12, 1.0F / 6},
                                   {1.0F / 24, -1.0F / 12, 1.0F / 6},
                                   {0, 0, 1}}};

template <auto& Forward>
constexpr auto transposed = [] {
  Matrix<Forward[0].size(), Forward.size()> result{};
  for (size_t row = 0; row < Forward.size(); ++row) {
    for (size_t column = 0; column < result.size(); ++column)
      result[column][row] = Forward[row][column];
  }
  return result;
}();

// One value for each of some channels or filters.
using Lanes = detail::Lanes<lanes>;

// Returns M x^T. The loops are unrolled so that the zeros of M cost nothing.
template <auto& M, size_t Rows, size_t Columns>
[[gnu::always_inline]] inline auto turned(const Matrix<Rows, Columns, Lanes>& x) {
  Matrix<M.size(), Rows, Lanes> result;  // NOLINT(*-member-init)
  for (size_t line = 0; line < Rows; ++line) {
#pragma GCC unroll 6
    for (size_t row = 0; row < M.size(); ++row) {
      Lanes::Vector sum = -Lanes::Vector{};  // Adding to a negative zero is no operation.
#pragma GCC unroll 6
      for (size_t column = 0; column < Columns; ++column) {
        if (M[row][column] != 0) sum += M[row][column] * x[line][column].values;
      }
      result[row][line].values = sum;
    }
  }
  return result;
}

// Computes M x M^T. `load` and `store` get an element's row, its column and its lanes.
template <auto& M, typename Load, typename Store>
[[gnu::always_inline]] inline void transform(const Load& load, const Store& store) {
  constexpr int64_t from = M[0].size();
  constexpr int64_t to = M.size();
  Matrix<from, from, Lanes> x;  // NOLINT(*-member-init)
  for (int64_t row = 0; row < from; ++row) {
    for (int64_t column = 0; column < from; ++column) load(row, column, x[row][column]);
  }
  const auto result = turned<M>(turned<M>(x));
  for (int64_t row = 0; row < to; ++row) {
    for (int64_t column = 0; column < to; ++column) store(row, column, result[row][column]);
  }
}

[[gnu::always_inline]] inline auto from_points(const float* values, int64_t pitch) {
  return [=](int64_t row, int64_t column, Lanes& x) {
    x.load(values + (((row * 6) + column) * pitch));
  };
}

[[gnu::always_inline]] inline auto to_points(float* values, int64_t pitch) {
  return [=](int64_t row, int64_t column, const Lanes& x) {
    x.store(values + (((row * 6) + column) * pitch));
  };
}

// Some channels of one tile.
struct TilePlace {
  ImageShape image;
  int64_t top = 0, left = 0, channel = 0;
  /// In each point.
  int64_t offset = 0;

  /// Negative outside the image.
  [[nodiscard, gnu::always_inline]] int64_t pixel(int64_t row, int64_t column) const {
    const int64_t y = top + row;
    const int64_t x = left + column;
    const bool is_inside = y >= 0 && y < image.height && x >= 0 && x < image.width;
    return is_inside ? (((y * image.width) + x) * image.channels) + channel : -1;
  }
};

template <typename Visit>
void for_each_tile(const ImageShape& image, int64_t padding, const Visit& visit) {
  int64_t offset = 0;
  for (int64_t y = 0; y < image.height; y += tile) {
    for (int64_t x = 0; x < image.width; x += tile) {
      for (int64_t channel = 0; channel < image.channels; channel += lanes, offset += lanes)
        visit(TilePlace{.image = image,
                        .top = y - padding,
                        .left = x - padding,
                        .channel = channel,
                        .offset = offset});
    }
  }
}

template <auto& M>
void spread_with(int64_t padding, const ImageShape& image, const float* pixels, float* values,
                 int64_t pitch) {
  for_each_tile(image, padding, [=](const TilePlace& place) {
    vectorised([=] {
      const auto load = [=](int64_t row, int64_t column, Lanes& x) {
        x.values = Lanes::Vector{};
        if (const int64_t pixel = place.pixel(row, column); pixel >= 0) x.load(pixels + pixel);
      };
      transform<M>(load, to_points(values + place.offset, pitch));
    });
  });
}

template <auto& M>
void collect_with(int64_t padding, const ImageShape& image, const float* values, int64_t pitch,
                  float* pixels) {
  for_each_tile(image, padding, [=](const TilePlace& place) {
    vectorised([=] {
      const auto store = [=](int64_t row, int64_t column, const Lanes& x) {
        const int64_t pixel = place.pixel(row, column);
        if (pixel < 0) return;
        Lanes sum{};
        if (padding > 0) sum.load(pixels + pixel);
        sum.values += x.values;
        sum.store(pixels + pixel);
      };
      transform<transposed<M>>(from_points(values + place.offset, pitch), store);
    });
  });
}

}  // namespace

void spread(Side side, const ImageShape& image, const float* pixels, float* values, int64_t pitch) {
  side == Side::Input ? spread_with<for_input>(1, image, pixels, values, pitch)
                      : spread_with<for_output>(0, image, pixels, values, pitch);
}

void collect(Side side, const ImageShape& image, const float* values, int64_t pitch,
             float* pixels) {
  side == Side::Input ? collect_with<for_input>(1, image, values, pitch, pixels)
                      : collect_with<for_output>(0, image, values, pitch, pixels);
}

void spread_filters(const float* filters, int64_t count, float* values, int64_t pitch) {
  for (int64_t first = 0; first < count; first += lanes) {
    vectorised([=] {
      const auto load = [=](int64_t row, int64_t column, Lanes& x) {
        for (int64_t lane = 0; lane < lanes; ++lane)
          x.values[lane] = filters[((first + lane) * 9) + (row * 3) + column];
      };
      transform<for_filter>(load, to_points(values + first, pitch));
    });
  }
}

void collect_filters(const float* values, int64_t pitch, int64_t count, float* filters) {
  for (int64_t first = 0; first < count; first += lanes) {
    vectorised([=] {
      const auto store = [=](int64_t row, int64_t column, const Lanes& x) {
        for (int64_t lane = 0; lane < lanes; ++lane)
          filters[((first + lane) * 9) + (row * 3) + column] = x.values[lane];
      };
      transform<transposed<for_filter>>(from_points(values + first, pitch), store);
    });
  }
}

}  // namespace accel::detail::winograd
