#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "device/gpus.hpp"

namespace accel::tests {

/// Collective. A `c10d::Backend` that reads and writes its tensors only when its `Work` is waited
/// for, so a missing wait gives a wrong value. It refuses what NCCL does, and on a simulated GPU
/// uses a stream of its own in the same way.
c10::intrusive_ptr<c10d::Backend> make_late_backend(const detail::BackendRequest& request);

}  // namespace accel::tests
