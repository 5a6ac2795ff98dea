// LibTorch's global CPU generator.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

namespace accel::detail {

/// The seed last given to `torch::manual_seed`.
uint64_t global_seed();

at::Generator make_generator(uint64_t seed);

/// Reseeds the global generator for a scope, and then restores it as if nothing had been drawn.
class ScopedGlobalSeed {
 public:
  explicit ScopedGlobalSeed(uint64_t seed);
  ScopedGlobalSeed(const ScopedGlobalSeed&) = delete;
  ScopedGlobalSeed& operator=(const ScopedGlobalSeed&) = delete;
  ~ScopedGlobalSeed();

 private:
  at::Generator generator_;
  at::Tensor saved_;
};

}  // namespace accel::detail
