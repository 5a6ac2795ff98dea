// Matrix products and embeddings. A function that returns an optional returns nothing for operands
// that its kernel does not take, which include all that LibTorch would refuse.
#pragma once

#include <optional>

#include "kernels/kernel.hpp"

namespace accel::detail {

enum class ProductLibrary : std::uint8_t { Blas, OneDnn, Own };

/// Depends only on the CPU's kind, the threads and the sizes, so that a rerun gives the same bits.
ProductLibrary choose_library(int64_t rows, int64_t inner, int64_t columns);

/// Writes `left @ right + bias` to a contiguous matrix. `bias` is a vector, or undefined.
void multiply(ProductLibrary library, const at::Tensor& result, const at::Tensor& left,
              const at::Tensor& right, const at::Tensor& bias = {});
inline void multiply(const at::Tensor& result, const at::Tensor& left, const at::Tensor& right,
                     const at::Tensor& bias = {}) {
  multiply(choose_library(left.size(0), left.size(1), right.size(1)), result, left, right, bias);
}

/// `linear`. `bias` may be undefined.
std::optional<at::Tensor> fast_linear(const at::Tensor& x, const at::Tensor& weight,
                                      const at::Tensor& bias);
/// `mm`, or `addmm` with a vector.
std::optional<at::Tensor> fast_product(const at::Tensor& x, const at::Tensor& matrix,
                                       const at::Tensor& bias);

/// `embedding` with a dense gradient.
std::optional<at::Tensor> fast_embedding(const at::Tensor& table, const at::Tensor& indices,
                                         int64_t padding_index);

}  // namespace accel::detail
