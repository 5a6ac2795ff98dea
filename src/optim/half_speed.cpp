#include "optim/half_speed.hpp"

#include <ATen/Functions.h>

#include <chrono>

#include "base/waiting.hpp"
#include "torch_internals/autocast.hpp"

namespace accel::detail {
namespace {

Seconds fastest_product(at::ScalarType dtype) {
  constexpr int64_t side = 192;
  constexpr int runs = 3;
  const auto matrix = at::ones({side, side}, dtype);
  auto fastest = Seconds::max();
  for (int run = 0; run < runs; ++run) {
    const auto start = std::chrono::steady_clock::now();
    at::mm(matrix, matrix);
    fastest = std::min<Seconds>(fastest, std::chrono::steady_clock::now() - start);
  }
  return fastest;
}

}  // namespace

double slowdown_on_cpu(at::ScalarType dtype) {
  const auto plain = suspend_autocast(at::kCPU);
  return fastest_product(dtype) / fastest_product(at::kFloat);
}

}  // namespace accel::detail
