#include "tuning/fake_quantization.hpp"

#include <ATen/Functions.h>

#include <cmath>

namespace accel::detail {
namespace {

double lowest_integer(int64_t bits) { return -std::ldexp(1.0, static_cast<int>(bits) - 1); }
double count_steps(int64_t bits) { return std::ldexp(1.0, static_cast<int>(bits)) - 1; }

at::Tensor in_full_precision(const at::Tensor& values) {
  return values.to(c10::promoteTypes(values.scalar_type(), at::kFloat));
}

constexpr double least_scale = std::numeric_limits<float>::min();

// The gradient passes straight through the rounding. Backward needs only where it was clamped.
at::Tensor straight_through(const at::Tensor& values, const at::Tensor& result,
                            const at::Tensor& is_clamped) {
  if (!values.requires_grad() || !at::GradMode::is_enabled()) return result;
  return result + (values - values.detach()).masked_fill(is_clamped, 0);
}

}  // namespace

at::Tensor Rounding::integers(const at::Tensor& values) const {
  return (in_full_precision(values.detach()) * (1 / scale)).round_().add_(zero_point);
}

at::Tensor Rounding::clamped(const at::Tensor& integers) const {
  return integers.clamp(lowest_integer(bits), lowest_integer(bits) + count_steps(bits));
}

at::Tensor Rounding::rounded(const at::Tensor& values) const {
  const at::Tensor free = integers(values);
  const at::Tensor kept = clamped(free);
  return straight_through(values, ((kept - zero_point) * scale).to(values.scalar_type()),
                          free != kept);
}

Rounding rounding_of_weight(const at::Tensor& weight, at::IntArrayRef dims, int64_t bits,
                            const WidenMaxima& widen) {
  const at::Tensor most = in_full_precision(weight.detach().abs().amax(dims, /*keepdim=*/true));
  if (widen) widen(most);
  return {.scale = (most / (count_steps(bits) / 2)).clamp_min_(least_scale),
          .zero_point = at::zeros_like(most),
          .bits = bits};
}

Rounding rounding_of_input(const at::Tensor& input, int64_t bits, const WidenMaxima& widen) {
  const auto [least, most] = at::aminmax(input.detach(), -1, /*keepdim=*/true);
  const at::Tensor reach = in_full_precision(at::stack({-least, most})).clamp_min_(0);
  if (widen) widen(reach);
  const at::Tensor scale = (reach.sum(0) / count_steps(bits)).clamp_min_(least_scale);
  return {.scale = scale,
          .zero_point =
              (reach[0] / scale).round_().clamp_max_(count_steps(bits)).add_(lowest_integer(bits)),
          .bits = bits};
}

}  // namespace accel::detail
