#include "torch_internals/overrides.hpp"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/batch_norm_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/instance_norm_compositeimplicitautograd_dispatch.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <algorithm>
#include <atomic>
#include <list>
#include <span>

namespace accel::detail {
namespace {

using OptionalTensor = std::optional<at::Tensor>;

std::atomic<BatchNormOverride> batch_norm_override = nullptr;
thread_local bool in_instance_norm = false;

at::Tensor batch_norm_kernel(const at::Tensor& input, const OptionalTensor& weight,
                             const OptionalTensor& bias, const OptionalTensor& mean,
                             const OptionalTensor& variance, bool training, double momentum,
                             double eps, bool cudnn) {
  if (training && !in_instance_norm) {
    auto result = batch_norm_override.load()({.input = input,
                                              .weight = weight.value_or(at::Tensor()),
                                              .bias = bias.value_or(at::Tensor()),
                                              .running_mean = mean.value_or(at::Tensor()),
                                              .running_var = variance.value_or(at::Tensor()),
                                              .momentum = momentum,
                                              .eps = eps});
    if (result) return *std::move(result);
  }
  return at::compositeimplicitautograd::batch_norm(input, weight, bias, mean, variance, training,
                                                   momentum, eps, cudnn);
}

at::Tensor instance_norm_kernel(const at::Tensor& input, const OptionalTensor& weight,
                                const OptionalTensor& bias, const OptionalTensor& mean,
                                const OptionalTensor& variance, bool uses_input, double momentum,
                                double eps, bool cudnn) {
  const auto restore = c10::make_scope_exit(
      [outer = std::exchange(in_instance_norm, true)] { in_instance_norm = outer; });
  return at::compositeimplicitautograd::instance_norm(input, weight, bias, mean, variance,
                                                      uses_input, momentum, eps, cudnn);
}

// The only key above autograd that LibTorch leaves free, besides the one for interception.
constexpr auto promotion_key = c10::DispatchKey::TESTING_ONLY_GenericMode;

bool holds_tensor_of(const c10::IValue& value, std::initializer_list<at::ScalarType> dtypes) {
  return value.isTensor() && value.toTensor().defined() &&
         std::ranges::count(dtypes, value.toTensor().scalar_type()) > 0;
}

void promoting_kernel(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
                      torch::jit::Stack* stack) {
  const auto arguments = std::span(*stack).last(handle.schema().arguments().size());
  const auto is_wide = [](const auto& value) { return holds_tensor_of(value, {at::kFloat}); };
  const auto is_narrow = [](const auto& value) {
    return holds_tensor_of(value, {at::kHalf, at::kBFloat16});
  };
  if (!keys.has_any(c10::autocast_dispatch_keyset) && std::ranges::any_of(arguments, is_wide) &&
      std::ranges::any_of(arguments, is_narrow)) {
    const std::string& name = handle.schema().name();
    const at::ScalarType first = arguments[0].toTensor().scalar_type();
    const at::ScalarType dtype = name.ends_with('_') ? first : at::kFloat;
    // Normalisations accept a 16-bit input with float32 weights.
    const bool is_accepted = name.ends_with("_norm") && first != at::kFloat;
    for (c10::IValue& value : arguments) {
      if (!is_accepted && (is_wide(value) || is_narrow(value))) value = value.toTensor().to(dtype);
    }
  }
  handle.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, promotion_key),
                         stack);
}

// It is never destroyed, since other threads may be inside its kernels.
torch::Library& make_library(const char* space, c10::DispatchKey dispatch_key) {
  static auto* const libraries = new std::list<torch::Library>;
  return libraries->emplace_back(torch::Library::IMPL, space, dispatch_key, __FILE__, __LINE__);
}

}  // namespace

void override_batch_norm(BatchNormOverride replacement) {
  if (batch_norm_override.exchange(replacement) != nullptr) return;
  using enum c10::DispatchKey;
  // Under InferenceMode, which skips autograd, a call arrives at BackendSelect.
  for (const auto place : {AutogradCPU, AutogradCUDA, AutogradPrivateUse1, BackendSelect}) {
    make_library("aten", place)
        .impl("batch_norm", TORCH_FN(batch_norm_kernel))
        .impl("instance_norm", TORCH_FN(instance_norm_kernel));
  }
}

void set_promoting_operands(bool promotes) {
  static bool is_registered = false;
  if (promotes && !std::exchange(is_registered, true)) {
    make_library("_", promotion_key).fallback(torch::CppFunction::makeFallthrough());
    torch::Library& library = make_library("aten", promotion_key);
    for (const char* name : {"addbmm",
                             "addmm",
                             "addmv",
                             "baddbmm",
                             "binary_cross_entropy",
                             "bmm",
                             "cdist",
                             "convolution",
                             "dot",
                             "group_norm",
                             "huber_loss",
                             "layer_norm",
                             "lerp.Scalar",
                             "lerp.Tensor",
                             "lerp_.Scalar",
                             "lerp_.Tensor",
                             "linalg_cross",
                             "mm",
                             "mv",
                             "nll_loss2d_forward",
                             "nll_loss_forward",
                             "prelu",
                             "scaled_dot_product_attention",
                             "vdot"}) {
      library.impl(name, torch::CppFunction::makeFromBoxedFunction<&promoting_kernel>());
    }
  }
  c10::impl::tls_set_dispatch_key_included(promotion_key, promotes);
}

}  // namespace accel::detail
