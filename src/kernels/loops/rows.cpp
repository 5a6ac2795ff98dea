#include "kernels/loops/rows.hpp"

#include <cmath>
#include <numbers>

#include "kernels/loops/simd.hpp"

namespace accel::detail {
namespace {

// Sums of a limited length are added in double precision, so that a long row loses no digits.
template <typename Term>
[[gnu::always_inline]] inline float sum_of(int64_t count, const Term& term) {
  constexpr int64_t chunk = 1024;
  double total = 0;
  for (int64_t begin = 0; begin < count; begin += chunk) {
    const int64_t end = std::min(begin + chunk, count);
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t index = begin; index < end; ++index) sum += term(index);
    total += sum;
  }
  return static_cast<float>(total);
}

[[gnu::always_inline]] inline float sigmoid_of(float x) {
  const float small = exp_of_negative(-std::abs(x));
  return (x < 0 ? small : 1) / (1 + small);
}

// GELU is `x * share(x)`.
struct GeluShare {
  float value;
  float slope;
};

// The normal distribution, within 1e-7, by formula 26.2.17 of Abramowitz and Stegun.
[[gnu::always_inline]] inline GeluShare exact_share(float x) {
  constexpr float peak = std::numbers::inv_sqrtpi_v<float> / std::numbers::sqrt2_v<float>;
  const float density = peak * exp_of_negative(-0.5F * x * x);
  const float t = 1 / (1 + (0.2316419F * std::abs(x)));
  const float tail =
      density * t *
      (0.319381530F +
       (t * (-0.356563782F + (t * (1.781477937F + (t * (-1.821255978F + (t * 1.330274429F))))))));
  return {.value = x < 0 ? tail : 1 - tail, .slope = density};
}

[[gnu::always_inline]] inline GeluShare tanh_share(float x) {
  constexpr float gain = 2 * std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>;
  constexpr float cubic = 0.044715F;
  const float share = sigmoid_of(gain * x * (1 + (cubic * x * x)));
  return {.value = share, .slope = share * (1 - share) * gain * (1 + (3 * cubic * x * x))};
}

template <auto Share>
void run_gelu(const float* x, float* result, int64_t count) {
  vectorised([=] {
    for_each_lane(count, [=](int64_t index) { result[index] = x[index] * Share(x[index]).value; });
  });
}

template <auto Share>
void run_gelu_backward(const float* x, const float* gradient, float* result, int64_t count) {
  vectorised([=] {
    for_each_lane(count, [=](int64_t index) {
      const GeluShare share = Share(x[index]);
      result[index] = gradient[index] * (share.value + (x[index] * share.slope));
    });
  });
}

}  // namespace

void gelu_forward(Gelu form, const float* x, float* result, int64_t count) {
  (form == Gelu::Exact ? run_gelu<exact_share> : run_gelu<tanh_share>)(x, result, count);
}

void gelu_backward(Gelu form, const float* x, const float* gradient, float* result, int64_t count) {
  (form == Gelu::Exact ? run_gelu_backward<exact_share>
                       : run_gelu_backward<tanh_share>)(x, gradient, result, count);
}

SoftmaxTerms softmax_terms(const float* logits, int64_t count) {
  SoftmaxTerms terms;
  vectorised([=, &terms] {
    // Integers that have the floats' order, since a maximum of floats is not vectorised.
    const auto flipped = [](int32_t bits) { return bits < 0 ? bits ^ INT32_MAX : bits; };
    int32_t most = INT32_MIN;
    for (int64_t index = 0; index < count; ++index)
      most = std::max(most, flipped(std::bit_cast<int32_t>(logits[index])));
    const auto largest = std::bit_cast<float>(flipped(most));
    const float sum =
        sum_of(count, [=](int64_t index) { return exp_of_negative(logits[index] - largest); });
    terms = {.largest = largest, .log_sum = std::log(sum)};
  });
  return terms;
}

void scaled_softmax(const float* logits, SoftmaxTerms terms, float factor, float* result,
                    int64_t count) {
  vectorised([=] {
    for_each_lane(count, [=](int64_t index) {
      result[index] = factor * exp_of_negative(logits[index] - terms.largest - terms.log_sum);
    });
  });
}

RowMoments RowNorm::forward(const float* x, const float* bias, float eps, float* result) const {
  RowMoments moments;
  vectorised([=, &moments, norm = *this] {
    const auto size = static_cast<float>(norm.count);
    const float mean =
        norm.centres ? sum_of(norm.count, [=](int64_t index) { return x[index]; }) / size : 0;
    const float squares =
        sum_of(norm.count, [=](int64_t index) { return (x[index] - mean) * (x[index] - mean); });
    const float scale = 1 / std::sqrt((squares / size) + eps);
    for_each_lane(norm.count, [=](int64_t index) {
      result[index] = (x[index] - mean) * scale * norm.weight[index];
    });
    if (bias != nullptr)
      for_each_lane(norm.count, [=](int64_t index) { result[index] += bias[index]; });
    moments = {.mean = mean, .scale = scale};
  });
  return moments;
}

void RowNorm::backward(const float* x, RowMoments moments, const float* gradient, float* x_gradient,
                       float* sums) const {
  vectorised([=, norm = *this] {
    const auto size = static_cast<float>(norm.count);
    const auto normalised = [=](int64_t index) {
      return (x[index] - moments.mean) * moments.scale;
    };
    const auto weighted = [=](int64_t index) { return gradient[index] * norm.weight[index]; };
    const float mean = norm.centres ? sum_of(norm.count, weighted) / size : 0;
    const float slope =
        sum_of(norm.count, [=](int64_t index) { return weighted(index) * normalised(index); }) /
        size;
    for_each_lane(norm.count, [=](int64_t index) {
      x_gradient[index] = (weighted(index) - mean - (normalised(index) * slope)) * moments.scale;
      sums[index] += gradient[index] * normalised(index);
      sums[norm.count + index] += gradient[index];
    });
  });
}

void gate_forward(const float* gate, const float* up, float* result, int64_t count) {
  vectorised([=] {
    for_each_lane(count, [=](int64_t index) {
      result[index] = gate[index] * sigmoid_of(gate[index]) * up[index];
    });
  });
}

void gate_backward(const float* gate, const float* up, const float* gradient, float* gate_gradient,
                   float* up_gradient, int64_t count) {
  vectorised([=] {
    for_each_lane(count, [=](int64_t index) {
      const float x = gate[index];
      const float opening = sigmoid_of(x);
      const float passed = gradient[index] * opening;
      gate_gradient[index] = passed * up[index] * (1 + (x * (1 - opening)));
      up_gradient[index] = passed * x;
    });
  });
}

void rotate_forward(const float* x, const float* cos, const float* sin, float* result,
                    int64_t half) {
  vectorised([=] {
    for_each_lane(half, [=](int64_t low) {
      const int64_t high = low + half;
      result[low] = (x[low] * cos[low]) - (x[high] * sin[low]);
      result[high] = (x[high] * cos[high]) + (x[low] * sin[high]);
    });
  });
}

void rotate_backward(const float* gradient, const float* cos, const float* sin, float* result,
                     int64_t half) {
  vectorised([=] {
    for_each_lane(half, [=](int64_t low) {
      const int64_t high = low + half;
      result[low] = (gradient[low] * cos[low]) + (gradient[high] * sin[high]);
      result[high] = (gradient[high] * cos[high]) - (gradient[low] * sin[low]);
    });
  });
}

}  // namespace accel::detail
