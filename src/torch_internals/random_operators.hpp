// Changes which generator LibTorch's random operators use when their caller names none.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <functional>

namespace accel::detail {

/// Must be called before the rest of this header has any effect, while no other thread of accel's
/// runs operators. Later calls do nothing.
void watch_random_operators();

/// While alive, this thread's random operators on the CPU draw from `generator()` and leave the
/// global generator alone. An empty function changes nothing.
class ThreadGenerator {
 public:
  explicit ThreadGenerator(std::function<at::Generator()> generator);
  ThreadGenerator(const ThreadGenerator&) = delete;
  ThreadGenerator& operator=(const ThreadGenerator&) = delete;
  ~ThreadGenerator();

 private:
  std::function<at::Generator()> generator_;
  const std::function<at::Generator()>* outer_;
};

/// Gets each `uniform_` and `normal_` that would use a global generator, and must call `fill`.
using FillObserver = void (*)(const at::Tensor& target, c10::function_ref<void()> fill);
void observe_random_fills(FillObserver observer);

}  // namespace accel::detail
