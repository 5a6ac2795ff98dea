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
  /// Valid after `proceed` or `answer`.
  [[nodiscard]] std::span<c10::IValue> results() const;
  /// Whether the operation writes to this argument.
  [[nodiscard]] bool writes(size_t argument) const;
  /// Whether the operator itself only makes views or reads metadata. Those that it calls may do
  /// more.
  [[nodiscard]] bool needs_no_data() const;
  /// Whether autocast is on, and has a rule for this operator.
  [[nodiscard]] bool is_autocast() const { return keys_.has_any(c10::autocast_dispatch_keyset); }
  /// Whether its kernel only calls other operators.
  [[nodiscard]] bool is_composite() const;

  /// Passes the call to the next interceptor, or else runs it with its `StorageGuard`s open.
  void proceed();
  /// Returns `result` without running the operator, which must have one result.
  void answer(c10::IValue result);
  /// The same for any number of results.
  void answer_all(std::span<c10::IValue> results);
  /// Runs the call without opening any `StorageGuard`. The operations that it calls open their own.
  void pass_on();
  /// Makes the call anew, from the top of the dispatcher.
  void start_again() { handle_.callBoxed(stack_); }

 private:
  void run();

  const c10::OperatorHandle& handle_;
  c10::DispatchKeySet keys_;
  torch::jit::Stack& stack_;
};

/// Adds the dispatch key to a tensor, or removes it. Later views inherit the key, clones do not,
/// and `set_data` drops it.
void set_intercepted(const at::Tensor& tensor, bool intercepted);
void add_dispatch_key(const at::Tensor& tensor, c10::DispatchKey key);
bool is_intercepted(const at::Tensor& tensor);

/// Calls `visit` on a tensor, or on each tensor of a list, if it is defined.
void for_each_tensor(const c10::IValue& value, c10::function_ref<void(const at::Tensor&)> visit);

/// Like a `TorchDispatchMode`, but above autograd: while alive, it gets the operations that its
/// thread calls, but not those that they call in turn. The newest interceptor comes first, and does
/// not see the operations that it calls itself.
class Interceptor {
 public:
  Interceptor();
  Interceptor(const Interceptor&) = delete;
  Interceptor& operator=(const Interceptor&) = delete;
  virtual ~Interceptor();

  virtual void handle(Operation& operation) = 0;
};

/// Hides a scope's operations from one interceptor.
class InterceptorPause {
 public:
  explicit InterceptorPause(Interceptor& interceptor);
  InterceptorPause(const InterceptorPause&) = delete;
  InterceptorPause& operator=(const InterceptorPause&) = delete;
  ~InterceptorPause();

 private:
  std::vector<Interceptor*> before_;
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
