// A kind of GPU that exists only in tests, so that accel's code for GPUs runs on any machine.
//
// It is LibTorch's device `PrivateUse1`, and computes with the CPU's kernels. As on CUDA, the host
// cannot reach its memory, its tensors do not mix with the host's, backward runs on another thread,
// and it has its own generator. A `Timeline` checks how its streams are used.
#pragma once

#include <ATen/core/Tensor.h>

#include "device/gpus.hpp"

namespace accel::tests {

/// Makes accel find this many GPUs. Once per process, before any backward.
void simulate_gpus(int count);

/// The GPUs' own connection is a `LateBackend`, which also takes tensors on the CPU.
const detail::Gpus& simulated_gpus();

/// If set, an allocation on the GPU runs out of memory when this returns true for its size.
inline std::function<bool(size_t bytes)> refuses_allocation;

// For the parts of the simulation.

inline constexpr c10::DeviceType simulated_type = c10::kPrivateUse1;

/// A CPU tensor over the same memory. It counts as a use on the current stream.
at::Tensor reach(const at::Tensor& tensor, bool writes, std::string_view by);
void register_simulated_kernels();

}  // namespace accel::tests
