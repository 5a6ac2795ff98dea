// LibTorch's random generators.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/MT19937RNGEngine.h>
#include <ATen/core/Tensor.h>

namespace accel::detail {

/// The state of the CPU's global generator. Unlike `get_state`, copying it allocates no tensor.
struct CpuGeneratorState {
  static CpuGeneratorState current();
  void install() const;

  at::mt19937_data_pod engine;
  std::optional<float> next_float_normal{};
  std::optional<double> next_double_normal{};
};

at::Generator make_generator(uint64_t seed);

at::Generator default_generator(c10::Device device);
void seed_generator(c10::Device device, uint64_t seed);

/// A generator and the state that it had when this was made.
class GeneratorState {
 public:
  explicit GeneratorState(at::Generator generator);
  GeneratorState(at::Generator generator, at::Tensor state)
      : generator_(std::move(generator)), state_(std::move(state)) {}
  [[nodiscard]] const at::Tensor& state() const { return state_; }
  [[nodiscard]] const at::Generator& generator() const { return generator_; }
  void restore() const;

 private:
  mutable at::Generator generator_;
  at::Tensor state_;
};

/// Reseeds the global generator for a scope, and then restores it as if nothing had been drawn.
class ScopedGlobalSeed {
 public:
  explicit ScopedGlobalSeed(uint64_t seed);
  ScopedGlobalSeed(const ScopedGlobalSeed&) = delete;
  ScopedGlobalSeed& operator=(const ScopedGlobalSeed&) = delete;
  ~ScopedGlobalSeed();

 private:
  GeneratorState saved_;
};

}  // namespace accel::detail
