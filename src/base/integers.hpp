// Integer arithmetic that plans share.
#pragma once

#include <algorithm>
#include <cstdint>

namespace accel::detail {

constexpr int64_t divide_up(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

constexpr int64_t round_up(int64_t value, int64_t multiple) {
  return divide_up(value, multiple) * multiple;
}

/// A seed that is unrelated to both arguments. It is the output function of SplitMix64.
constexpr uint64_t mix_seed(uint64_t seed, uint64_t number) {
  uint64_t value = seed + ((number + 1) * 0x9e3779b97f4a7c15);
  value = (value ^ (value >> 30)) * 0xbf58476d1ce4e5b9;
  value = (value ^ (value >> 27)) * 0x94d049bb133111eb;
  return value ^ (value >> 31);
}

struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  [[nodiscard]] constexpr int64_t size() const { return end - begin; }
  constexpr bool operator==(const Range&) const = default;
};

/// Some elements of one tensor in a list.
struct Piece {
  size_t tensor = 0;
  Range elements;
};

/// Part `index` of `count` items cut into `parts` contiguous ranges at multiples of `granule`.
/// The first parts get one granule more where the division is not even, and the last part gets the
/// items that fill no granule.
constexpr Range even_part(int64_t count, int64_t parts, int64_t index, int64_t granule = 1) {
  const int64_t granules = count / granule;
  const auto boundary = [&](int64_t part) {
    if (part == parts) return count;
    return ((granules / parts * part) + std::min(part, granules % parts)) * granule;
  };
  return {.begin = boundary(index), .end = boundary(index + 1)};
}

}  // namespace accel::detail
