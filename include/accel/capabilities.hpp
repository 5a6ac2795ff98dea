// What this build of accel can do on this machine. None of these needs an `Accelerator`.
#pragma once

#include <string>
#include <string_view>

namespace accel {

/// Whether accel can train on a GPU here.
bool is_cuda_available();
/// Whether GPUs can be connected through NCCL here.
bool is_nccl_available();
/// Whether ranks can be connected through MPI.
bool is_mpi_available();
/// Whether LibTorch can compute in bf16 or fp16 on the default device, however slowly.
bool is_bf16_available();
bool is_fp16_available();
/// Whether `mixed_precision: fp8` works on the default device, however slowly.
bool is_fp8_available();
/// Whether the GPU here multiplies 8-bit floats itself, so that fp8 can gain speed.
bool check_cuda_fp8_capability();

/// accel's version, such as "0.1.0".
std::string version();

/// Compares two versions, as in `compare_versions("2.14.1+cpu", ">=", "2.11")`. The operations are
/// <, <=, ==, !=, >= and >. Versions are ordered as Python's packages are:
/// 2.1.dev1 < 2.1a0 < 2.1rc1 < 2.1 == 2.1.0+cpu < 2.1.post1.
/// Throws for any other operation, or for a malformed version.
bool compare_versions(std::string_view version, std::string_view operation, std::string_view other);

/// `compare_versions` for the LibTorch that accel was built with: `is_torch_version(">=", "2.11")`.
bool is_torch_version(std::string_view operation, std::string_view version);

}  // namespace accel
