#include "torch_internals/generators.hpp"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>

#include <mutex>

namespace accel::detail {

CpuGeneratorState CpuGeneratorState::current() {
  auto& generator = *at::detail::getDefaultCPUGenerator().get<at::CPUGeneratorImpl>();
  const std::scoped_lock lock(generator.mutex_);
  return {.engine = generator.engine().data(),
          .next_float_normal = generator.next_float_normal_sample(),
          .next_double_normal = generator.next_double_normal_sample()};
}

void CpuGeneratorState::install() const {
  auto& generator = *at::detail::getDefaultCPUGenerator().get<at::CPUGeneratorImpl>();
  const std::scoped_lock lock(generator.mutex_);
  at::mt19937 replacement = generator.engine();
  replacement.set_data(engine);
  generator.set_engine(replacement);
  generator.set_next_float_normal_sample(next_float_normal);
  generator.set_next_double_normal_sample(next_double_normal);
}

at::Generator make_generator(uint64_t seed) { return at::detail::createCPUGenerator(seed); }

at::Generator default_generator(c10::Device device) {
  return at::globalContext().defaultGenerator(device);
}

void seed_generator(c10::Device device, uint64_t seed) {
  at::Generator generator = default_generator(device);
  const std::scoped_lock lock(generator.mutex());
  generator.set_current_seed(seed);
}

GeneratorState::GeneratorState(at::Generator generator) : generator_(std::move(generator)) {
  const std::scoped_lock lock(generator_.mutex());
  state_ = generator_.get_state();
}

void GeneratorState::restore() const {
  const std::scoped_lock lock(generator_.mutex());
  generator_.set_state(state_);
}

ScopedGlobalSeed::ScopedGlobalSeed(uint64_t seed) : saved_(default_generator(at::kCPU)) {
  seed_generator(at::kCPU, seed);
}

ScopedGlobalSeed::~ScopedGlobalSeed() { saved_.restore(); }

}  // namespace accel::detail
