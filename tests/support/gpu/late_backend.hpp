#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "device/gpus.hpp"

namespace accel::tests {

/// What this process's backends have been asked to do, on its main or autograd thread.
struct LaunchedCall {
  /// The job's ranks in the backend's group, and how many backends this process had made before.
  std::vector<int> group;
  int backend = 0;
  /// Such as "all_reduce SUM", "reduce_scatter AVG" or "all_gather".
  std::string operation;
  int64_t bytes = 0;
  /// The caller's current stream.
  int64_t stream = 0;
};
/// Called before each launch.
inline std::function<void(const LaunchedCall&)> on_launch;

/// Collective. A `c10d::Backend` that reads and writes its tensors only when its `Work` is waited
/// for, so a missing wait gives a wrong value. It refuses what NCCL does, and on a simulated GPU
/// uses a stream of its own in the same way.
c10::intrusive_ptr<c10d::Backend> make_late_backend(const detail::BackendRequest& request);

}  // namespace accel::tests
