#include "tuning/fp8.hpp"

#include <ATen/Functions.h>
#include <torch/csrc/autograd/custom_function.h>

#include <cmath>

#include "base/integers.hpp"
#include "base/report.hpp"
#include "torch_internals/autocast.hpp"

namespace accel::detail {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// A matrix whose elements are `bits / scale`.
struct Scaled {
  at::Tensor bits;
  at::Tensor scale;
};

Scaled to_fp8(const at::Tensor& matrix, bool has_wide_range, int64_t margin) {
  const double most = has_wide_range ? 57344 : 448;
  const at::Tensor values = matrix.to(at::kFloat);
  const at::Tensor largest = values.abs().max().to(at::kDouble).clamp_min(1e-12);
  const at::Tensor scale = at::full_like(largest, std::ldexp(most, -static_cast<int>(margin)))
                               .div_(largest)
                               .to(at::kFloat);
  return {(values * scale)
              .clamp_(-most, most)
              .to(has_wide_range ? at::kFloat8_e5m2 : at::kFloat8_e4m3fn),
          scale};
}

// cuBLAS takes sizes that are multiples of 16, and its second factor by columns.
at::Tensor multiply_on_gpu(const Scaled& left, const Scaled& right, at::ScalarType dtype) {
  const auto padded = [](const at::Tensor& bits) {
    const auto missing = [&](int64_t dim) { return round_up(bits.size(dim), 16) - bits.size(dim); };
    return at::constant_pad_nd(bits.view(at::kByte), {0, missing(1), 0, missing(0)})
        .contiguous()
        .view(bits.scalar_type());
  };
  return at::_scaled_mm(padded(left.bits), padded(right.bits.t()).t(), left.scale.reciprocal(),
                        right.scale.reciprocal(), {}, {}, dtype)
      .narrow(0, 0, left.bits.size(0))
      .narrow(1, 0, right.bits.size(1))
      .clone(at::MemoryFormat::Contiguous);
}

at::Tensor multiply_scaled(const Scaled& left, const Scaled& right, at::ScalarType dtype) {
  // No GPU multiplies two E5M2 matrices.
  if (has_fp8_products(left.bits.device()) && right.bits.scalar_type() == at::kFloat8_e4m3fn)
    return multiply_on_gpu(left, right, dtype);
  return at::mm(left.bits.to(at::kFloat) / left.scale, right.bits.to(at::kFloat) / right.scale)
      .to(dtype);
}

// One of the three products, by its place in `Fp8Settings::keeps_16_bits`. The left factor of the
// last two is the gradient.
at::Tensor fp8_product(size_t place, const at::Tensor& left, const at::Tensor& right,
                       at::ScalarType dtype, const Fp8Settings& settings) {
  const auto plain = suspend_autocast(left.device().type());
  if (settings.keeps_16_bits.at(place) || left.numel() == 0)
    return left.to(dtype).mm(right.to(dtype));
  const bool is_wide = settings.format == Fp8Format::E5M2;
  const bool is_left_wide = is_wide || (settings.format == Fp8Format::HYBRID && place > 0);
  return multiply_scaled(to_fp8(left, is_left_wide, settings.margin),
                         to_fp8(right, is_wide, settings.margin), dtype);
}

struct HeldSettings : torch::CustomClassHolder {
  Fp8Settings settings;
};

// It saves the operands as they are, so a sharded or quantised weight has no copy in the graph.
struct Fp8Product : torch::autograd::Function<Fp8Product> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight, const c10::IValue& held) {
    context->save_for_backward({input, weight});
    context->saved_data["settings"] = held;
    return fp8_product(0, input, weight.t(), input.scalar_type(),
                       static_cast<HeldSettings&>(*held.toCapsule()).settings);
  }

  static variable_list backward(AutogradContext* context, variable_list gradients) {
    if (at::GradMode::is_enabled()) fail("a layer in fp8 cannot be differentiated twice");
    const auto saved = context->get_saved_variables();
    const auto& settings =
        static_cast<HeldSettings&>(*context->saved_data["settings"].toCapsule()).settings;
    const at::ScalarType dtype = saved[0].scalar_type();
    variable_list results(3);
    if (context->needs_input_grad(0))
      results[0] = fp8_product(1, gradients[0], saved[1], dtype, settings);
    if (context->needs_input_grad(1))
      results[1] = fp8_product(2, gradients[0].t(), saved[0], dtype, settings);
    return results;
  }
};

}  // namespace

at::Tensor fp8_linear(const at::Tensor& input, const at::Tensor& weight, at::ScalarType dtype,
                      const Fp8Settings& settings) {
  auto held = c10::make_intrusive<HeldSettings>();
  held->settings = settings;
  at::DimVector shape(input.sizes());
  shape.back() = weight.size(0);
  return Fp8Product::apply(input.to(dtype).reshape({-1, input.size(-1)}), weight,
                           c10::IValue::make_capsule(std::move(held)))
      .view(shape);
}

bool has_fp8_products(c10::Device device) {
  if (!device.is_cuda()) return false;
  static const bool has = [&] {
    try {
      const Scaled ones = to_fp8(at::ones({16, 16}, at::device(device)), false, 0);
      return multiply_on_gpu(ones, ones, at::kBFloat16).eq(16).all().item<bool>();
    } catch (const c10::Error&) {
      return false;
    }
  }();
  return has;
}

}  // namespace accel::detail
