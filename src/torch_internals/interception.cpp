#include "torch_internals/interception.hpp"

#include <c10/util/ScopeExit.h>
#include <torch/library.h>

namespace accel::detail {
namespace {

constexpr auto key = c10::DispatchKey::DeferredInit;
constexpr c10::DispatchKeySet later_keys(c10::DispatchKeySet::FULL_AFTER, key);

thread_local std::vector<Interceptor*> chain;

// The key is part of the thread's state only while there is someone to tell.
void update_key() { c10::impl::tls_set_dispatch_key_included(key, !chain.empty()); }

void fallback(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
              torch::jit::Stack* stack) {
  Operation(handle, keys, *stack).proceed();
}

// A key takes one fallback per process, so a program that never needs it leaves it to others.
void register_fallback() {
  [[maybe_unused]] static const auto* const library = [] {
    auto* made = new torch::Library(torch::Library::IMPL, "_", key, __FILE__, __LINE__);
    made->fallback(torch::CppFunction::makeFromBoxedFunction<&fallback>());
    return made;
  }();
}

}  // namespace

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

void Operation::proceed() {
  if (chain.empty()) return handle_.redispatchBoxed(keys_ & later_keys, &stack_);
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

std::span<Interceptor* const> Interceptor::active() { return chain; }

WithoutInterceptors::WithoutInterceptors() : hidden_(std::exchange(chain, {})) { update_key(); }

WithoutInterceptors::~WithoutInterceptors() {
  chain = std::move(hidden_);
  update_key();
}

}  // namespace accel::detail
