#include "torch_internals/generators.hpp"

#include <ATen/CPUGeneratorImpl.h>

#include <mutex>

namespace accel::detail {

uint64_t global_seed() { return at::detail::getDefaultCPUGenerator().current_seed(); }

at::Generator make_generator(uint64_t seed) { return at::detail::createCPUGenerator(seed); }

ScopedGlobalSeed::ScopedGlobalSeed(uint64_t seed)
    : generator_(at::detail::getDefaultCPUGenerator()) {
  const std::scoped_lock lock(generator_.mutex());
  saved_ = generator_.get_state();
  generator_.set_current_seed(seed);
}

ScopedGlobalSeed::~ScopedGlobalSeed() {
  const std::scoped_lock lock(generator_.mutex());
  generator_.set_state(saved_);
}

}  // namespace accel::detail
