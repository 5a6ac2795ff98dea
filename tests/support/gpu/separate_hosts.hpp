// Lets ranks that share one real GPU use NCCL, which refuses that only within a host.
#pragma once

namespace accel::tests {

/// Makes NCCL take each rank for a host, joined by sockets on loopback, and accel take each rank's
/// GPU for another. The ranks' kernels then wait for each other's turns on the GPU, which is slow.
void pose_as_separate_hosts();

}  // namespace accel::tests
