#include <accel/capabilities.hpp>

#include <ATen/ops/ones.h>
#include <torch/version.h>

namespace accel {
namespace {

bool can_multiply(at::ScalarType dtype) {
  try {
    const auto matrix = at::ones({2, 2}, dtype);
    return matrix.mm(matrix).sum().item<double>() == 8;
  } catch (const c10::Error&) {
    return false;
  }
}

}  // namespace

// accel has only a CPU back end, whatever LibTorch itself could reach.
bool is_cuda_available() { return false; }
bool is_nccl_available() { return false; }
bool is_mpi_available() { return true; }

bool is_bf16_available() { return can_multiply(at::kBFloat16); }
bool is_fp16_available() { return can_multiply(at::kHalf); }

bool is_torch_version(std::string_view operation, std::string_view version) {
  return compare_versions(TORCH_VERSION, operation, version);
}

}  // namespace accel
