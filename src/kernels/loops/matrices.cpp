// A block of the right matrix is copied into panels that stay in the second-level cache, and each
// strip of the left matrix passes over them. A tile of the result is summed in registers.
#include "kernels/loops/matrices.hpp"

#include <array>
#include <memory>

#include "kernels/loops/simd.hpp"

namespace accel::detail {
namespace {

constexpr int64_t lanes = 8;
using Floats = Lanes<lanes>;

// A tile takes 12 of AVX2's 16 registers.
constexpr int64_t tile_rows = 6;
constexpr int64_t tile_columns = 2 * lanes;
constexpr int64_t most_depth = 384;
constexpr int64_t block_floats = int64_t{48} * 1024;
constexpr int64_t line_floats = 16;
// A transposed left matrix is copied this many rows at a time, which are whole cache lines.
constexpr int64_t group_rows = 48;

struct alignas(64) Scratch {
  std::array<float, block_floats> panels;
  std::array<float, most_depth * group_rows> strips;
};

// The size of the fewest equal parts, rounded up to whole tiles. `most` must be whole tiles.
int64_t part_size(int64_t total, int64_t most) {
  return round_up(divide_up(total, divide_up(total, most)), tile_columns);
}

// Writes the transpose of 8 x 8 values into a panel, by three rounds of interleaving.
[[gnu::always_inline]] inline void transpose(const float* from, int64_t stride, float* to) {
  std::array<Floats, lanes> a{};
  std::array<Floats, lanes> b{};
#pragma GCC unroll 8
  for (int64_t row = 0; row < lanes; ++row) a[row].load(from + (row * stride));
#pragma GCC unroll 4
  for (int64_t row = 0; row < lanes; row += 2) {
    const auto& x = a[row].values;
    const auto& y = a[row + 1].values;
    b[row].values = __builtin_shufflevector(x, y, 0, 8, 1, 9, 4, 12, 5, 13);
    b[row + 1].values = __builtin_shufflevector(x, y, 2, 10, 3, 11, 6, 14, 7, 15);
  }
#pragma GCC unroll 4
  for (int64_t pair = 0; pair < 4; ++pair) {
    const auto& x = b[(pair / 2 * 4) + (pair % 2)].values;
    const auto& y = b[(pair / 2 * 4) + (pair % 2) + 2].values;
    a[2 * pair].values = __builtin_shufflevector(x, y, 0, 1, 8, 9, 4, 5, 12, 13);
    a[(2 * pair) + 1].values = __builtin_shufflevector(x, y, 2, 3, 10, 11, 6, 7, 14, 15);
  }
#pragma GCC unroll 4
  for (int64_t row = 0; row < 4; ++row) {
    const auto& x = a[row].values;
    const auto& y = a[row + 4].values;
    Floats{__builtin_shufflevector(x, y, 0, 1, 2, 3, 8, 9, 10, 11)}.store(to +
                                                                          (row * tile_columns));
    Floats{__builtin_shufflevector(x, y, 4, 5, 6, 7, 12, 13, 14, 15)}.store(
        to + ((row + 4) * tile_columns));
  }
}

// A block of the right matrix. Each panel has `depth` rows of `tile_columns`.
struct Panels {
  float* first = nullptr;
  int64_t depth = 0;

  [[nodiscard, gnu::always_inline]] float* at(int64_t row, int64_t column) const {
    return first + (((column / tile_columns * depth) + row) * tile_columns) +
           (column % tile_columns);
  }

  // `rows` is a multiple of `lanes`, and `columns` one of `tile_columns`.
  [[gnu::always_inline]] void copy_whole_tiles(MatrixView from, int64_t rows,
                                               int64_t columns) const {
    if (from.column_stride != 1) {
      for (int64_t column = 0; column < columns; column += lanes) {
        for (int64_t row = 0; row < rows; row += lanes)
          transpose(from.at(row, column), from.column_stride, at(row, column));
      }
      return;
    }
    for (int64_t top = 0; top < rows; top += lanes) {
      for (int64_t column = 0; column < columns; column += tile_columns) {
        for (int64_t row = top; row < top + lanes; ++row)
          std::memcpy(at(row, column), from.at(row, column), tile_columns * sizeof(float));
      }
    }
  }

  // Pads the last panel with zeros.
  [[gnu::always_inline]] void copy(MatrixView from, int64_t columns) const {
    const int64_t whole_columns = columns / tile_columns * tile_columns;
    const int64_t whole_rows = depth / lanes * lanes;
    copy_whole_tiles(from, whole_rows, whole_columns);
    for (int64_t left = 0; left < columns; left += tile_columns) {
      for (int64_t row = left < whole_columns ? whole_rows : 0; row < depth; ++row) {
        float* own = at(row, left);
        for (int64_t lane = 0; lane < tile_columns; ++lane)
          own[lane] = left + lane < columns ? *from.at(row, left + lane) : 0;
      }
    }
  }
};

// Each strip has `depth` columns of `tile_rows`. `from` has a row stride of 1.
void copy_strips(MatrixView from, int64_t rows, int64_t depth, float* strips) {
  const int64_t whole_rows = rows / tile_rows * tile_rows;
  for (int64_t column = 0; column < depth; ++column) {
    const float* values = from.at(0, column);
    float* first = strips + (column * tile_rows);
    for (int64_t row = 0; row < whole_rows; row += tile_rows)
      std::memcpy(first + (row * depth), values + row, tile_rows * sizeof(float));
    if (whole_rows < rows)
      std::copy(values + whole_rows, values + rows, first + (whole_rows * depth));
  }
}

// Fetches a part of a matrix into the cache, a line at a time, while tiles are being summed.
class Prefetcher {
 public:
  Prefetcher() = default;
  Prefetcher(MatrixView matrix, int64_t rows, int64_t columns)
      : run_(matrix.first),
        runs_(matrix.column_stride == 1 ? rows : columns),
        length_(matrix.column_stride == 1 ? columns : rows),
        stride_(matrix.column_stride == 1 ? matrix.row_stride : matrix.column_stride) {}

  [[nodiscard, gnu::always_inline]] bool is_done() const { return runs_ == 0; }
  [[gnu::always_inline]] void step() {
    if (is_done()) return;
    __builtin_prefetch(run_ + offset_, 0, 2);
    offset_ += line_floats;
    if (offset_ < length_) return;
    offset_ = 0;
    if (--runs_ > 0) run_ += stride_;
  }

 private:
  const float* run_ = nullptr;
  int64_t runs_ = 0, length_ = 0, stride_ = 0, offset_ = 0;
};

// Writes `left @ panel + start`. The left values are a copied strip, or rows with this stride.
struct Tile {
  const float* left = nullptr;
  int64_t left_stride = 0;
  const float* panel = nullptr;
  int64_t depth = 0;
  /// May be null.
  const float* start = nullptr;
  int64_t start_stride = 0;
  float* result = nullptr;
  int64_t result_stride = 0;
};

template <int64_t Rows, bool IsCopied>
[[gnu::always_inline]] inline void multiply_tile(const Tile& tile, Prefetcher& ahead) {
  std::array<Floats, 2 * Rows> sums{};
#pragma GCC unroll 12
  for (int64_t half = 0; half < 2 * Rows; ++half)
    __builtin_prefetch(
        tile.result + (half / 2 * tile.result_stride) + (half % 2 * (tile_columns - 1)), 1);
  const auto add_products = [&](int64_t inner) {
    Floats low{};
    Floats high{};
    low.load(tile.panel + (inner * tile_columns));
    high.load(tile.panel + (inner * tile_columns) + lanes);
#pragma GCC unroll 6
    for (int64_t row = 0; row < Rows; ++row) {
      const float x =
          tile.left[IsCopied ? (inner * tile_rows) + row : (row * tile.left_stride) + inner];
      sums[2 * row].values += x * low.values;
      sums[(2 * row) + 1].values += x * high.values;
    }
  };
  int64_t inner = 0;
  for (; inner + line_floats <= tile.depth; inner += line_floats) {
    ahead.step();
#pragma GCC unroll 16
    for (int64_t step = 0; step < line_floats; ++step) add_products(inner + step);
  }
  for (; inner < tile.depth; ++inner) add_products(inner);
#pragma GCC unroll 12
  for (int64_t half = 0; half < 2 * Rows; ++half) {
    if (tile.start != nullptr) {
      Floats start{};
      start.load(tile.start + (half / 2 * tile.start_stride) + (half % 2 * lanes));
      sums[half].values += start.values;
    }
    sums[half].store(tile.result + (half / 2 * tile.result_stride) + (half % 2 * lanes));
  }
}

template <int64_t Rows, bool IsCopied>
void multiply_strip(const Tile& first, int64_t columns, Prefetcher& prefetcher) {
  vectorised([&] {
    Prefetcher ahead = prefetcher;
    std::array<float, Rows * tile_columns> spare;  // NOLINT(*-member-init)
    for (int64_t column = 0; column < columns; column += tile_columns) {
      Tile tile = first;
      tile.panel += column * tile.depth;
      tile.result += column;
      if (tile.start != nullptr) tile.start += column;
      const int64_t count = columns - column;
      if (count < tile_columns) {
        tile.start = nullptr;
        tile.result = spare.data();
        tile.result_stride = tile_columns;
      }
      multiply_tile<Rows, IsCopied>(tile, ahead);
      for (int64_t row = 0; count < tile_columns && row < Rows; ++row) {
        for (int64_t lane = 0; lane < count; ++lane) {
          const float start =
              first.start ? first.start[(row * first.start_stride) + column + lane] : 0;
          first.result[(row * first.result_stride) + column + lane] =
              spare[(row * tile_columns) + lane] + start;
        }
      }
    }
    prefetcher = ahead;
  });
}

template <bool IsCopied>
constexpr std::array strip_by_rows{multiply_strip<1, IsCopied>, multiply_strip<2, IsCopied>,
                                   multiply_strip<3, IsCopied>, multiply_strip<4, IsCopied>,
                                   multiply_strip<5, IsCopied>, multiply_strip<6, IsCopied>};

// `block` is a product whose right matrix is in the panels. With `adds` it adds to the result.
void multiply_block(const MatrixProduct& block, bool adds, Scratch& scratch,
                    Prefetcher next_block) {
  // Fetched earlier, the next block would push the panels out of the cache.
  constexpr int64_t fetching_rows = 132;
  const bool copies = block.left.column_stride != 1;
  Prefetcher next_group;
  for (int64_t row = 0; row < block.rows; row += tile_rows) {
    const int64_t rest = block.rows - row;
    if (copies && row % group_rows == 0) {
      copy_strips(block.left.from(row, 0), std::min(rest, group_rows), block.inner,
                  scratch.strips.data());
      next_group = rest > group_rows
                       ? Prefetcher(block.left.from(row + group_rows, 0),
                                    std::min(rest - group_rows, group_rows), block.inner)
                       : Prefetcher();
    }
    float* result = block.result + (row * block.result_stride);
    const Tile tile{
        .left = copies ? &scratch.strips[row % group_rows * block.inner] : block.left.at(row, 0),
        .left_stride = block.left.row_stride,
        .panel = scratch.panels.data(),
        .depth = block.inner,
        .start = adds ? result : block.bias,
        .start_stride = adds ? block.result_stride : 0,
        .result = result,
        .result_stride = block.result_stride};
    const auto& strips = copies ? strip_by_rows<true> : strip_by_rows<false>;
    strips.at(std::min(rest, tile_rows) - 1)(
        tile, block.columns,
        next_group.is_done() && rest <= fetching_rows ? next_block : next_group);
  }
}

}  // namespace

MatrixProduct MatrixProduct::part(Range own_rows, Range own_columns) const {
  MatrixProduct own = *this;
  own.rows = own_rows.size();
  own.columns = own_columns.size();
  own.left = left.from(own_rows.begin, 0);
  own.right = right.from(0, own_columns.begin);
  if (bias != nullptr) own.bias += own_columns.begin;
  own.result += (own_rows.begin * result_stride) + own_columns.begin;
  return own;
}

void MatrixProduct::compute() const {
  thread_local const auto scratch = std::make_unique<Scratch>();
  const int64_t depth = part_size(inner, most_depth);
  const int64_t breadth = part_size(columns, block_floats / depth / tile_columns * tile_columns);
  const int64_t layers = divide_up(inner, depth);
  const int64_t blocks = layers * divide_up(columns, breadth);
  const auto block_at = [&](int64_t index) {
    const int64_t column = index / layers * breadth;
    const int64_t top = index % layers * depth;
    MatrixProduct block =
        part({.end = rows}, {.begin = column, .end = std::min(columns, column + breadth)});
    block.inner = std::min(depth, inner - top);
    block.left = block.left.from(0, top);
    block.right = block.right.from(top, 0);
    return block;
  };
  for (int64_t index = 0; index < blocks; ++index) {
    const MatrixProduct block = block_at(index);
    const Panels panels{.first = scratch->panels.data(), .depth = block.inner};
    vectorised([=] { panels.copy(block.right, block.columns); });
    const MatrixProduct next = index + 1 < blocks ? block_at(index + 1) : MatrixProduct();
    multiply_block(block, index % layers > 0, *scratch,
                   Prefetcher(next.right, next.inner, next.columns));
  }
}

}  // namespace accel::detail
