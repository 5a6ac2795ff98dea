#include "comm/shm/window_kernel.hpp"

#include <ATen/Dispatch.h>
#include <ATen/OpMathType.h>

#include <array>
#include <cmath>
#include <cstring>

namespace accel::detail {
namespace {

template <typename T, typename Combine>
void combine_as(const SharedWindow& window, Range elements, double factor, int target,
                Combine combine) {
  using Wide = at::opmath_type<T>;
  constexpr int64_t block = 2048;
  const auto scale = std::is_integral_v<T> ? Wide{1} : static_cast<Wide>(factor);
  std::array<Wide, block> sums;  // NOLINT(*-member-init): written before it is read.

  for (int64_t begin = elements.begin; begin < elements.end; begin += block) {
    const int64_t count = std::min(block, elements.end - begin);
    const auto part = [&](int rank) { return reinterpret_cast<T*>(window.at(rank, begin)); };
    T* result = part(target);
    const auto finish = [&](const auto* left, const T* right) {
      for (int64_t index = 0; index < count; ++index) {
        result[index] = static_cast<T>(combine(Wide(left[index]), Wide(right[index])) * scale);
      }
    };
    if (window.parts == 1) {
      for (int64_t index = 0; index < count; ++index) result[index] = Wide(result[index]) * scale;
    } else if (window.parts == 2) {
      // Naming the target as the left operand tells the compiler that the two are one.
      finish(result, part(1 - target));
    } else {
      std::copy_n(part(0), count, sums.begin());
      for (int rank = 1; rank < window.parts - 1; ++rank) {
        const T* operand = part(rank);
        for (int64_t index = 0; index < count; ++index) {
          sums[index] = combine(sums[index], Wide(operand[index]));
        }
      }
      finish(sums.data(), part(window.parts - 1));
    }
  }
}

template <typename T>
void combine_as(const SharedWindow& window, Range elements, ReduceOp op, double factor,
                int target) {
  using Wide = at::opmath_type<T>;
  const auto run = [&](auto combine) { combine_as<T>(window, elements, factor, target, combine); };
  // NaN wins, as in torch::minimum.
  if (op == ReduceOp::Min) {
    run([](Wide left, Wide right) { return std::isnan(left) || left < right ? left : right; });
  } else if (op == ReduceOp::Max) {
    run([](Wide left, Wide right) { return std::isnan(left) || left > right ? left : right; });
  } else {
    run([](Wide left, Wide right) { return static_cast<Wide>(left + right); });
  }
}

}  // namespace

void combine_parts(const SharedWindow& window, Range elements, ReduceOp op, double factor,
                   int target) {
  AT_DISPATCH_ALL_TYPES_AND2(at::kHalf, at::kBFloat16, window.dtype, "all_reduce",
                             [&] { combine_as<scalar_t>(window, elements, op, factor, target); });
}

void combine_rows(const at::Tensor& rows, ReduceOp op) {
  const SharedWindow parts{.first = static_cast<std::byte*>(rows.data_ptr()),
                           .stride = rows.size(1) * rows.element_size(),
                           .parts = static_cast<int>(rows.size(0)),
                           .dtype = rows.scalar_type()};
  combine_parts(parts, {.end = rows.size(1)}, op, op == ReduceOp::Mean ? 1.0 / parts.parts : 1, 0);
}

void spread_part(const SharedWindow& window, Range elements, int source) {
  const size_t bytes = elements.size() * c10::elementSize(window.dtype);
  for (int rank = 0; rank < window.parts; ++rank) {
    if (rank == source) continue;
    std::memcpy(window.at(rank, elements.begin), window.at(source, elements.begin), bytes);
  }
}

}  // namespace accel::detail
