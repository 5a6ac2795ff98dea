#include "torch_internals/onednn.hpp"

#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>

namespace accel::detail {

bool can_use_onednn() { return at::hasMKLDNN() && at::globalContext().userEnabledMkldnn(); }

at::Tensor multiply_by_onednn(const at::Tensor& left, const at::Tensor& right) {
  static const auto linear =
      c10::Dispatcher::singleton().findSchemaOrThrow("mkldnn::_linear_pointwise", "");
  // For other strides oneDNN has only a slow reference kernel.
  const at::Tensor weight = right.t().is_contiguous() ? right.t() : right.contiguous().t();
  torch::jit::Stack stack{left, weight, {}, "none", c10::List<std::optional<at::Scalar>>(), ""};
  linear.callBoxed(stack);
  return stack[0].toTensor();
}

}  // namespace accel::detail
