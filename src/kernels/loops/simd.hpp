// What the loops of this folder share. They are plain C++ without LibTorch, written so that a
// compiler vectorises them.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <numbers>

namespace accel::detail {

#ifdef __x86_64__
template <typename Loop>
[[gnu::target("avx2,fma"), gnu::flatten]] void run_with_avx2(const Loop& loop) {
  loop();
}
#endif

/// Runs `loop`, compiled for AVX2 if this CPU has it. What it calls must be `always_inline`.
template <typename Loop>
void vectorised(const Loop& loop) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return run_with_avx2(loop);
#endif
  loop();
}

/// Floats that are computed together. A struct, so that it is passed alike with any ISA.
template <int64_t Count>
struct Lanes {
  using Vector [[gnu::vector_size(Count * sizeof(float))]] = float;
  Vector values;

  [[gnu::always_inline]] void load(const float* from) { std::memcpy(&values, from, sizeof values); }
  [[gnu::always_inline]] void store(float* to) const { std::memcpy(to, &values, sizeof values); }
};

/// Calls `step` with each index. The calls must not depend on each other.
template <typename Step>
[[gnu::always_inline]] inline void for_each_lane(int64_t count, const Step& step) {
#pragma omp simd
  for (int64_t index = 0; index < count; ++index) step(index);
}

/// `std::exp` for `x <= 0`, within 2 units of the last place, and 0 below -87. It keeps a NaN. The
/// standard function is a call, which would stop a loop from being vectorised.
[[gnu::always_inline]] inline float exp_of_negative(float x) {
  constexpr float least = -87;
  // Adding this leaves a number's nearest integer in the lowest bits.
  constexpr float rounder = 0x1.8p23F;
  const float shifted = (x * std::numbers::log2e_v<float>)+rounder;
  const float twos = shifted - rounder;
  // x - twos * ln(2), in two steps of which the first is exact.
  constexpr float coarse = 355.0F / 512;
  constexpr auto fine = static_cast<float>(std::numbers::ln2 - coarse);
  const float rest = (x - (twos * coarse)) - (twos * fine);
  float series = 1.0F / 5040;
  series = (series * rest) + (1.0F / 720);
  series = (series * rest) + (1.0F / 120);
  series = (series * rest) + (1.0F / 24);
  series = (series * rest) + (1.0F / 6);
  series = (series * rest) + 0.5F;
  series = (series * rest) + 1;
  series = (series * rest) + 1;
  const auto power = std::bit_cast<float>((std::bit_cast<uint32_t>(shifted) + 127) << 23);
  return x < least ? 0 : series * power;
}

}  // namespace accel::detail
