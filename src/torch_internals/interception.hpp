// Seeing the operations of a module that knows nothing of accel. C++ modules have no forward hooks,
// so this uses a dispatch key that sits above autograd and autocast.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/stack.h>

#include <span>
#include <string_view>
#include <vector>

namespace accel::detail {

/// One call of an operator, on its way to the kernel.
class Operation {
 public:
  Operation(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, torch::jit::Stack& stack)
      : handle_(handle), keys_(keys), stack_(stack) {}

  /// Such as "aten::add", without the overload.
  [[nodiscard]] std::string_view name() const { return handle_.schema().name(); }
  [[nodiscard]] const c10::OperatorHandle& handle() const { return handle_; }
  /// Valid before `proceed` or `answer`.
  [[nodiscard]] std::span<c10::IValue> arguments() const;
  /// Valid after them.
  [[nodiscard]] std::span<c10::IValue> results() const;
  /// Whether the operation writes to this argument.
  [[nodiscard]] bool writes(size_t argument) const;
  /// Whether it only makes views or reads metadata itself, whatever the operations that it calls
  /// do.
  [[nodiscard]] bool needs_no_data() const;
  /// Whether autocast is on, and has a rule for this operator.
  [[nodiscard]] bool is_autocast() const { return keys_.has_any(c10::autocast_dispatch_keyset); }
  /// Whether its kernel only calls other operators.
  [[nodiscard]] bool is_composite() const;

  /// Hands it to the next interceptor, or else to its arguments' `StorageGuard`s, and runs it.
  void proceed();
  /// In place of `proceed`, for an operator with one result.
  void answer(c10::IValue result);
  /// Runs it without opening any `StorageGuard`. The operations that it calls open their own.
  void pass_on();

 private:
  void run();

  const c10::OperatorHandle& handle_;
  c10::DispatchKeySet keys_;
  torch::jit::Stack& stack_;
};

/// Makes all operations on this tensor, and on views made of it later, pass through here or not.
void set_intercepted(const at::Tensor& tensor, bool intercepted);

/// Calls `visit` on a tensor, or on each tensor of a list, if it is defined.
void for_each_tensor(const c10::IValue& value, c10::function_ref<void(const at::Tensor&)> visit);

/// While alive, gets the operations that its thread calls, but not those that they call in turn.
/// The newest interceptor comes first, and does not see the operations that it calls itself.
class Interceptor {
 public:
  Interceptor();
  Interceptor(const Interceptor&) = delete;
  Interceptor& operator=(const Interceptor&) = delete;
  virtual ~Interceptor();

  virtual void handle(Operation& operation) = 0;
};

/// Hides a scope's operations from the interceptors that began before it.
class WithoutInterceptors {
 public:
  WithoutInterceptors();
  WithoutInterceptors(const WithoutInterceptors&) = delete;
  WithoutInterceptors& operator=(const WithoutInterceptors&) = delete;
  ~WithoutInterceptors();

 private:
  std::vector<Interceptor*> hidden_;
};

}  // namespace accel::detail
