// Hooks on single operators of LibTorch. Unlike an `Interceptor`, they cost other operators
// nothing.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <span>
#include <string>

namespace accel::detail {

/// One call of a hooked operator.
class HookedCall {
 public:
  HookedCall(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, torch::jit::Stack& stack)
      : handle_(handle), keys_(keys), stack_(stack) {}

  [[nodiscard]] const c10::OperatorHandle& handle() const { return handle_; }
  /// They may be replaced before `run`.
  [[nodiscard]] std::span<c10::IValue> arguments() const;
  /// The result of an operator that has one, after `run` or `answer`.
  [[nodiscard]] c10::IValue& result() const { return stack_.back(); }
  /// Whether autocast has yet to apply a rule to this call.
  [[nodiscard]] bool awaits_autocast() const {
    return keys_.has_any(c10::autocast_dispatch_keyset);
  }

  /// Runs LibTorch's own kernel.
  void run() const;
  /// In place of `run`, for an operator with one result.
  void answer(c10::IValue value) const;

 private:
  const c10::OperatorHandle& handle_;
  c10::DispatchKeySet keys_;
  torch::jit::Stack& stack_;
};

/// Sends the calls of an `aten` operator, such as "addmm" or "lerp.Scalar", to `handler` for the
/// rest of the process. All operators share the last handler given.
///
/// "batch_norm" and "instance_norm" are hooked on every thread, below autocast. Other operators are
/// hooked above autocast and any `Interceptor`, and only on threads that have hooks enabled.
c10::OperatorHandle hook_operator(const std::string& name, void (*handler)(const HookedCall&));

/// For this thread. Returns the earlier setting.
bool set_hooks_enabled(bool enabled);
/// Has the hooks see calls on this tensor and its views on any thread, until its next `set_data`.
void hook_on_all_threads(const at::Tensor& tensor);

}  // namespace accel::detail
