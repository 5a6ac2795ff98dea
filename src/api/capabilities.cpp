#include <accel/capabilities.hpp>

#include <ATen/ops/ones.h>
#include <torch/version.h>

#include "device/gpus.hpp"
#include "tuning/fp8.hpp"

namespace accel {
namespace {

bool can_multiply(at::ScalarType dtype) {
  try {
    const auto matrix =
        at::ones({2, 2}, at::dtype(dtype).device(is_cuda_available() ? at::kCUDA : at::kCPU));
    return matrix.mm(matrix).sum().item<double>() == 8;
  } catch (const c10::Error&) {
    return false;
  }
}

}  // namespace

bool is_cuda_available() {
  return detail::built_in_gpus() != nullptr && detail::built_in_gpus()->count() > 0;
}

// A build with CUDA always has NCCL.
bool is_nccl_available() { return is_cuda_available(); }

bool is_bf16_available() { return can_multiply(at::kBFloat16); }
bool is_fp16_available() { return can_multiply(at::kHalf); }

bool is_fp8_available() try {
  const auto matrix = at::ones({2, 2}, at::device(is_cuda_available() ? at::kCUDA : at::kCPU));
  return detail::fp8_linear(matrix, matrix, at::kBFloat16, {}).sum().item<double>() == 8;
} catch (const c10::Error&) {
  return false;
}

bool check_cuda_fp8_capability() {
  return is_cuda_available() && detail::has_fp8_products(at::kCUDA);
}

bool is_torch_version(std::string_view operation, std::string_view version) {
  return compare_versions(TORCH_VERSION, operation, version);
}

}  // namespace accel
