#include "torch_internals/random_operators.hpp"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <algorithm>
#include <atomic>
#include <span>

namespace accel::detail {
namespace {

// Every call passes this key just before its device's kernel. LibTorch uses it only for factories
// such as `randn`, which fill their result with another operator.
constexpr auto random_key = c10::DispatchKey::BackendSelect;

thread_local const std::function<at::Generator()>* thread_generator = nullptr;
std::atomic<FillObserver> fill_observer = nullptr;

void random_kernel(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
                   torch::jit::Stack* stack) {
  const auto later = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, random_key);
  const auto run = [&] { handle.redispatchBoxed(later, stack); };
  const c10::FunctionSchema& schema = handle.schema();
  const auto arguments = std::span(*stack).last(schema.arguments().size());
  c10::IValue& generator = arguments[schema.argumentIndexWithName("generator").value_or(0)];
  if (!generator.isNone()) return run();
  if (thread_generator != nullptr && later.highestPriorityTypeId() == c10::DispatchKey::CPU) {
    generator = (*thread_generator)();
    return run();
  }
  const FillObserver observer = fill_observer;
  const bool fills = schema.name() == "aten::uniform_" || schema.name() == "aten::normal_";
  if (observer == nullptr || !fills) return run();
  observer(at::Tensor(arguments[0].toTensor()), run);
}

}  // namespace

void watch_random_operators() {
  // It is never destroyed, since other threads may be inside its kernels.
  [[maybe_unused]] static const auto* const library = [] {
    auto* made = new torch::Library(torch::Library::IMPL, "aten", random_key, __FILE__, __LINE__);
    auto& dispatcher = c10::Dispatcher::singleton();
    for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
      const auto handle = dispatcher.findSchema(name);
      if (!handle || !name.name.starts_with("aten::") ||
          !handle->schema().argumentIndexWithName("generator") ||
          handle->hasKernelForDispatchKey(random_key)) {
        continue;
      }
      made->impl(c10::toString(name).c_str(),
                 torch::CppFunction::makeFromBoxedFunction<&random_kernel>());
    }
    return made;
  }();
}

ThreadGenerator::ThreadGenerator(std::function<at::Generator()> generator)
    : generator_(std::move(generator)), outer_(thread_generator) {
  if (generator_) thread_generator = &generator_;
}

ThreadGenerator::~ThreadGenerator() { thread_generator = outer_; }

void observe_random_fills(FillObserver observer) { fill_observer = observer; }

}  // namespace accel::detail
