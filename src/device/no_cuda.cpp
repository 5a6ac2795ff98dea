#include "device/gpus.hpp"

namespace accel::detail {

const Gpus* built_in_gpus() { return nullptr; }

}  // namespace accel::detail
