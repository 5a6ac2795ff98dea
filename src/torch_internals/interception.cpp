#include "torch_internals/interception.hpp"

#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <algorithm>

#include "torch_internals/low_precision.hpp"
#include "torch_internals/storage_guard.hpp"

namespace accel::detail {
namespace {

constexpr auto interception_key = c10::DispatchKey::DeferredInit;
constexpr c10::DispatchKeySet later_keys(c10::DispatchKeySet::FULL_AFTER, interception_key);

thread_local std::vector<Interceptor*> chain;

// The key is part of the thread's state only while there is someone to tell.
void update_key() { c10::impl::tls_set_dispatch_key_included(interception_key, !chain.empty()); }

void fallback(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
              torch::jit::Stack* stack) {
  Operation(handle, keys, *stack).proceed();
}

// A key takes one fallback per process, so a program that never needs it leaves it to others.
void register_fallback() {
  [[maybe_unused]] static const auto& library =
      (new torch::Library(torch::Library::IMPL, "_", interception_key, __FILE__, __LINE__))
          ->fallback(torch::CppFunction::makeFromBoxedFunction<&fallback>());
}

struct KeySetOf : c10::TensorImpl {
  static c10::DispatchKeySet& get(const at::Tensor& tensor) {
    return tensor.unsafeGetTensorImpl()->*&KeySetOf::key_set_;
  }
};

struct GuardUse {
  std::shared_ptr<StorageGuard> guard;
  bool writes = false;
};

}  // namespace

void set_intercepted(const at::Tensor& tensor, bool intercepted) {
  if (intercepted) register_fallback();
  c10::DispatchKeySet& keys = KeySetOf::get(tensor);
  keys = intercepted ? keys.add(interception_key) : keys.remove(interception_key);
}

void add_dispatch_key(const at::Tensor& tensor, c10::DispatchKey key) {
  KeySetOf::get(tensor) = tensor.key_set().add(key);
}

bool is_intercepted(const at::Tensor& tensor) { return tensor.key_set().has(interception_key); }

std::span<c10::IValue> Operation::arguments() const {
  return std::span(stack_).last(handle_.schema().arguments().size());
}

std::span<c10::IValue> Operation::results() const {
  return std::span(stack_).last(handle_.schema().returns().size());
}

bool Operation::writes(size_t argument) const {
  const auto& declared = handle_.schema().arguments();
  const c10::AliasInfo* alias = declared[argument].alias_info();
  if (alias != nullptr) return alias->isWrite();
  // The normalisations update their statistics without saying so in their schemas.
  if (!declared[argument].name().starts_with("running_")) return false;
  for (size_t index = 0; index < declared.size(); ++index) {
    const std::string& flag = declared[index].name();
    if (flag == "training" || flag == "use_input_stats") return arguments()[index].toBool();
  }
  return false;
}

bool Operation::needs_no_data() const {
  const c10::FunctionSchema& schema = handle_.schema();
  const c10::AliasInfo* alias = schema.arguments().front().alias_info();
  if (alias != nullptr && !alias->isWrite()) return true;
  if (handle_.hasTag(at::Tag::inplace_view)) return name() != "aten::set_";
  const auto is_tensor = [](const c10::Argument& result) {
    return result.type()->kind() == c10::TypeKind::TensorType ||
           !result.type()->containedTypes().empty();
  };
  if (name() == "aten::requires_grad_" || name() == "aten::data") return true;
  return std::ranges::none_of(schema.returns(), is_tensor) && is_composite();
}

bool Operation::is_composite() const {
  return handle_.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd);
}

void Operation::pass_on() { handle_.redispatchBoxed(keys_ & later_keys, &stack_); }

void Operation::run() {
  if (LowPrecisionForm::offer(*this)) return;
  c10::SmallVector<GuardUse, 4> uses;
  const auto values = arguments();
  for (size_t index = 0; index < values.size(); ++index) {
    for_each_tensor(values[index], [&](const at::Tensor& tensor) {
      if (auto guard = guard_of(tensor)) uses.push_back({std::move(guard), writes(index)});
    });
  }
  // What a kernel calls for its own work concerns no guard and no low-precision form.
  if (values.empty() || (uses.empty() && is_composite()) || needs_no_data()) return pass_on();
  for (const auto& use : uses) {
    if (use.guard->intercept(*this)) return;
  }
  const bool writes_any = std::ranges::any_of(uses, &GuardUse::writes);
  size_t opened = 0;
  const auto close = c10::make_scope_exit([&] {
    while (opened > 0) uses[--opened].guard->close(writes_any);
  });
  for (; opened < uses.size(); ++opened) uses[opened].guard->open(writes_any);
  {
    const c10::impl::ExcludeDispatchKeyGuard inner_operations_pass(interception_key);
    pass_on();
  }
  for (const auto& use : uses) {
    if (use.writes) use.guard->keep_writes();
  }
}

void Operation::proceed() {
  if (chain.empty()) return run();
  Interceptor* next = chain.back();
  chain.pop_back();
  update_key();
  const auto put_back = c10::make_scope_exit([next] {
    chain.push_back(next);
    update_key();
  });
  next->handle(*this);
}

void Operation::answer(c10::IValue result) {
  torch::jit::drop(stack_, arguments().size());
  stack_.push_back(std::move(result));
}

void Operation::answer_all(std::span<c10::IValue> results) {
  torch::jit::drop(stack_, arguments().size());
  std::ranges::move(results, std::back_inserter(stack_));
}

void for_each_tensor(const c10::IValue& value, c10::function_ref<void(const at::Tensor&)> visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) visit(value.toTensor());
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) for_each_tensor(item, visit);
  }
}

Interceptor::Interceptor() {
  register_fallback();
  chain.push_back(this);
  update_key();
}

Interceptor::~Interceptor() {
  std::erase(chain, this);
  update_key();
}

InterceptorPause::InterceptorPause(Interceptor& interceptor) : before_(chain) {
  std::erase(chain, &interceptor);
  update_key();
}

InterceptorPause::~InterceptorPause() {
  chain = std::move(before_);
  update_key();
}

WithoutInterceptors::WithoutInterceptors() : hidden_(std::exchange(chain, {})) { update_key(); }

WithoutInterceptors::~WithoutInterceptors() {
  chain = std::move(hidden_);
  update_key();
}

}  // namespace accel::detail
