#include "rewrite/promotion.hpp"

#include <algorithm>

#include "base/text.hpp"

namespace accel::detail {
namespace {

bool holds_tensor_of(const c10::IValue& value, std::initializer_list<at::ScalarType> dtypes) {
  return value.isTensor() && value.toTensor().defined() &&
         std::ranges::count(dtypes, value.toTensor().scalar_type()) > 0;
}

class OperandPromotion final : public Rewrite {
 public:
  [[nodiscard]] Phase phase() const override { return Phase::NumberFormat; }

  [[nodiscard]] std::vector<std::string> operators() const override {
    return split(
        "addbmm addmm addmv baddbmm binary_cross_entropy bmm cdist convolution dot group_norm "
        "huber_loss layer_norm lerp.Scalar lerp.Tensor lerp_.Scalar lerp_.Tensor linalg_cross mm "
        "mv "
        "nll_loss2d_forward nll_loss_forward prelu scaled_dot_product_attention vdot",
        ' ');
  }

  void apply(const HookedCall& call, c10::function_ref<void()> next) const override {
    const auto arguments = call.arguments();
    const auto is_wide = [](const auto& value) { return holds_tensor_of(value, {at::kFloat}); };
    const auto is_narrow = [](const auto& value) {
      return holds_tensor_of(value, {at::kHalf, at::kBFloat16});
    };
    if (call.awaits_autocast() || std::ranges::none_of(arguments, is_wide) ||
        std::ranges::none_of(arguments, is_narrow)) {
      return next();
    }
    const std::string& name = call.handle().schema().name();
    const at::ScalarType first = arguments[0].toTensor().scalar_type();
    // Normalisations accept a 16-bit input with float32 weights.
    if (name.ends_with("_norm") && first != at::kFloat) return next();
    const at::ScalarType dtype = name.ends_with('_') ? first : at::kFloat;
    for (c10::IValue& value : arguments) {
      if (is_wide(value) || is_narrow(value)) value = value.toTensor().to(dtype);
    }
    next();
  }
};

}  // namespace

std::shared_ptr<const Rewrite> make_operand_promotion() {
  return std::make_shared<OperandPromotion>();
}

}  // namespace accel::detail
