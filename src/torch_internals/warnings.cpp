#include "torch_internals/warnings.hpp"

#include <mutex>
#include <unordered_set>

namespace accel::detail {

void WithoutRepeatedWarnings::process(const c10::Warning& warning) {
  if (dynamic_cast<WithoutRepeatedWarnings*>(outer_) == nullptr) {
    static std::mutex mutex;
    static std::unordered_set<size_t> shown;
    const std::scoped_lock lock(mutex);
    if (!shown.insert(std::hash<std::string>()(warning.msg())).second) return;
  }
  outer_->process(warning);
}

}  // namespace accel::detail
