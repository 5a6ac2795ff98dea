#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

namespace accel::detail {

/// While alive, calls a function each time that backward has added to a leaf's gradient. It is not
/// called for `autograd::grad`, and the gradient may still be undefined.
class GradientHook {
 public:
  GradientHook(at::Tensor leaf, std::function<void()> callback);
  GradientHook(const GradientHook&) = delete;
  GradientHook& operator=(const GradientHook&) = delete;
  ~GradientHook();

 private:
  at::Tensor leaf_;
};

}  // namespace accel::detail
