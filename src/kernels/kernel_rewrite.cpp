#include "kernels/kernel_rewrite.hpp"

#include <ATen/Functions.h>

#include <map>
#include <mutex>

#include "kernels/batch_norm.hpp"
#include "kernels/convolution.hpp"
#include "kernels/products.hpp"
#include "kernels/rowwise.hpp"
#include "torch_internals/allocator.hpp"
#include "torch_internals/autocast.hpp"

namespace accel::detail {
namespace {

// Each function gets the arguments in the order of its operator's schema.
using Arguments = std::span<c10::IValue>;
using KernelResult = std::optional<at::Tensor>;

at::Tensor tensor_or_undefined(const c10::IValue& value) {
  return value.isTensor() ? value.toTensor() : at::Tensor();
}

KernelResult rewrite_linear(Arguments given) {
  return fast_linear(given[0].toTensor(), given[1].toTensor(), tensor_or_undefined(given[2]));
}

KernelResult rewrite_mm(Arguments given) {
  return fast_product(given[0].toTensor(), given[1].toTensor(), {});
}

KernelResult rewrite_addmm(Arguments given) {
  if (!given[3].toScalar().equal(1) || !given[4].toScalar().equal(1)) return std::nullopt;
  return fast_product(given[1].toTensor(), given[2].toTensor(), given[0].toTensor());
}

KernelResult rewrite_embedding(Arguments given) {
  const bool scales_or_is_sparse = given[3].toBool() || given[4].toBool();
  return scales_or_is_sparse
             ? std::nullopt
             : fast_embedding(given[0].toTensor(), given[1].toTensor(), given[2].toInt());
}

KernelResult rewrite_convolution(Arguments given) {
  const auto stride = given[3].toDimVector();
  const auto padding = given[4].toDimVector();
  const auto is_pair = [](const at::DimVector& sizes) {
    return sizes.size() == 1 || sizes.size() == 2;
  };
  const bool is_dilated =
      std::ranges::any_of(given[5].toDimVector(), [](int64_t gap) { return gap != 1; });
  if (!is_pair(stride) || !is_pair(padding) || is_dilated || given[6].toBool() ||
      given[8].toInt() != 1)
    return std::nullopt;
  return fast_convolution(given[0].toTensor(), given[1].toTensor(), tensor_or_undefined(given[2]),
                          {stride.front(), stride.back()}, {padding.front(), padding.back()});
}

bool normalises_last_dim(Arguments given) {
  const at::Tensor weight = tensor_or_undefined(given[2]);
  return weight.defined() && weight.sizes() == at::IntArrayRef(given[1].toDimVector());
}

KernelResult rewrite_layer_norm(Arguments given) {
  if (!normalises_last_dim(given)) return std::nullopt;
  Tensors inputs{given[0].toTensor(), given[2].toTensor()};
  if (tensor_or_undefined(given[3]).defined()) inputs.push_back(given[3].toTensor());
  return fast_norm(Norm::Layer, inputs, given[4].toDouble());
}

KernelResult rewrite_rms_norm(Arguments given) {
  if (!normalises_last_dim(given)) return std::nullopt;
  return fast_norm(Norm::Rms, {given[0].toTensor(), given[2].toTensor()},
                   given[3].toOptional<double>().value_or(std::numeric_limits<float>::epsilon()));
}

KernelResult rewrite_batch_norm(Arguments given) {
  if (!given[5].toBool()) return std::nullopt;
  return fast_batch_norm({.x = given[0].toTensor(),
                          .weight = tensor_or_undefined(given[1]),
                          .bias = tensor_or_undefined(given[2]),
                          .running_mean = tensor_or_undefined(given[3]),
                          .running_var = tensor_or_undefined(given[4]),
                          .momentum = given[6].toDouble(),
                          .eps = given[7].toDouble()});
}

KernelResult rewrite_gelu(Arguments given) {
  const std::string& form = given[1].toStringRef();
  if (form != "none" && form != "tanh") return std::nullopt;
  return fast_gelu(given[0].toTensor(), form == "none" ? Gelu::Exact : Gelu::Tanh);
}

KernelResult rewrite_cross_entropy(Arguments given) {
  if (tensor_or_undefined(given[2]).defined() || given[5].toDouble() != 0) return std::nullopt;
  return fast_cross_entropy(given[0].toTensor(), given[1].toTensor(), given[3].toInt(),
                            given[4].toInt());
}

// An exported model passes a dense mask, which LibTorch would turn into floats and add to the
// scores.
KernelResult simplify_attention(Arguments given) {
  const at::Tensor& query = given[0].toTensor();
  const at::Tensor& key = given[1].toTensor();
  at::Tensor mask = tensor_or_undefined(given[3]);
  if (!mask.defined() || !mask.is_cpu() || mask.scalar_type() != at::kBool || given[5].toBool() ||
      query.is_nested() || query.dim() != 4 || key.dim() != 4 ||
      !at::is_expandable_to(mask.sizes(),
                            {query.size(0), query.size(1), query.size(2), key.size(2)}))
    return std::nullopt;
  for (int64_t dim = 0; dim < mask.dim(); ++dim) {
    if (mask.stride(dim) == 0 && mask.size(dim) > 1) mask = mask.narrow(dim, 0, 1);
  }
  if (mask.all().item<bool>()) {
    given[3] = {};
  } else if (mask.eq(at::ones({query.size(2), key.size(2)}, at::kBool).tril_())
                 .all()
                 .item<bool>()) {
    given[3] = {};
    given[5] = true;
  }
  return std::nullopt;
}

struct KernelRule {
  KernelResult (*answer)(Arguments) = nullptr;
  /// The narrowest use that has it.
  KernelUse use{};
};

const std::map<std::string_view, KernelRule>& kernel_rules() {
  using enum KernelUse;
  static const std::map<std::string_view, KernelRule> rules{
      {"cross_entropy_loss", {rewrite_cross_entropy, Loss}},
      {"batch_norm", {rewrite_batch_norm, MixedPrecision}},
      {"gelu", {rewrite_gelu, MixedPrecision}},
      {"layer_norm", {rewrite_layer_norm, MixedPrecision}},
      {"rms_norm", {rewrite_rms_norm, MixedPrecision}},
      {"scaled_dot_product_attention", {simplify_attention, MixedPrecision}},
      {"linear", {rewrite_linear, Float32}},
      {"mm", {rewrite_mm, Float32}},
      {"addmm", {rewrite_addmm, Float32}},
      {"embedding", {rewrite_embedding, Float32}},
      {"convolution", {rewrite_convolution, Float32}}};
  return rules;
}

class KernelRewrite final : public Rewrite {
 public:
  explicit KernelRewrite(KernelUse use) : use_(use) {}

  [[nodiscard]] Phase phase() const override { return Phase::Kernel; }

  [[nodiscard]] std::vector<std::string> operators() const override {
    std::vector<std::string> names;
    for (const auto& [name, rule] : kernel_rules()) {
      if (rule.use <= use_) names.emplace_back(name);
    }
    return names;
  }

  void apply(const HookedCall& call, c10::function_ref<void()> next) const override {
    // Not before, or the whole weights that `prepare` frees as it shards them would be kept too.
    std::call_once(first_call_, [&] { kept_memory_.emplace(); });
    const std::string_view name = call.handle().schema().name();
    const KernelRule& rule = kernel_rules().at(name.substr(name.rfind(':') + 1));
    if (rule.use == KernelUse::Float32 && AutocastState::current(at::kCPU).enabled) return next();
    KernelResult answer = rule.answer(call.arguments());
    answer ? call.answer(std::move(*answer)) : next();
  }

 private:
  KernelUse use_;
  mutable std::once_flag first_call_;
  mutable std::optional<KeepFreedMemory> kept_memory_;
};

}  // namespace

std::shared_ptr<const Rewrite> make_kernel_rewrite(KernelUse use) {
  return std::make_shared<KernelRewrite>(use);
}

}  // namespace accel::detail
