#include "torch_internals/operator_hooks.hpp"

#include <torch/library.h>

#include <atomic>
#include <list>
#include <mutex>
#include <set>

#include "torch_internals/interception.hpp"

namespace accel::detail {
namespace {

// The only key above autograd that LibTorch leaves free, besides the one for interception.
constexpr auto hook_key = c10::DispatchKey::TESTING_ONLY_GenericMode;

std::atomic<void (*)(const HookedCall&)> hook_handler = nullptr;
std::atomic<bool> is_hook_key_registered = false;

void hooked_kernel(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
                   torch::jit::Stack* stack) {
  hook_handler.load()(HookedCall(handle, keys, *stack));
}

// It is never destroyed, since other threads may be inside its kernels.
torch::Library& make_library(const char* space, c10::DispatchKey dispatch_key) {
  static auto* const libraries = new std::list<torch::Library>;
  return libraries->emplace_back(torch::Library::IMPL, space, dispatch_key, __FILE__, __LINE__);
}

void register_hook(const std::string& name) {
  using enum c10::DispatchKey;
  std::vector places{hook_key};
  if (name == "batch_norm" || name == "instance_norm") {
    // They only call other operators, so their autograd keys are free. Under InferenceMode, which
    // skips autograd, a call arrives at BackendSelect.
    places = {AutogradCPU, AutogradCUDA, AutogradPrivateUse1, BackendSelect};
  } else if (!is_hook_key_registered) {
    make_library("_", hook_key).fallback(torch::CppFunction::makeFallthrough());
    is_hook_key_registered = true;
  }
  for (const auto place : places) {
    make_library("aten", place)
        .impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<&hooked_kernel>());
  }
}

}  // namespace

std::span<c10::IValue> HookedCall::arguments() const {
  return std::span(stack_).last(handle_.schema().arguments().size());
}

void HookedCall::run() const {
  constexpr c10::DispatchKeySet below_hook(c10::DispatchKeySet::FULL_AFTER, hook_key);
  if (keys_.has(hook_key)) return handle_.redispatchBoxed(keys_ & below_hook, &stack_);
  handle_.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, stack_);
}

void HookedCall::answer(c10::IValue value) const {
  torch::jit::drop(stack_, arguments().size());
  stack_.push_back(std::move(value));
}

c10::OperatorHandle hook_operator(const std::string& name, void (*handler)(const HookedCall&)) {
  static std::mutex mutex;
  static std::set<std::string> hooked;
  const size_t dot = name.find('.');
  const auto handle = c10::Dispatcher::singleton().findSchemaOrThrow(
      ("aten::" + name.substr(0, dot)).c_str(), dot == std::string::npos ? "" : &name[dot + 1]);
  const std::scoped_lock lock(mutex);
  hook_handler = handler;
  if (hooked.insert(name).second) register_hook(name);
  return handle;
}

void hook_on_all_threads(const at::Tensor& tensor) { add_dispatch_key(tensor, hook_key); }

bool set_hooks_enabled(bool enabled) {
  const bool earlier = c10::impl::tls_is_dispatch_key_included(hook_key);
  c10::impl::tls_set_dispatch_key_included(hook_key, enabled && is_hook_key_registered);
  return earlier;
}

}  // namespace accel::detail
