// Frozen matrices in few bits. The tensor keeps its shape and dtype. Each operator that reads it
// gets its values in temporary memory, also in backward.
#pragma once

#include <accel/options.hpp>

#include "weights/layout.hpp"

namespace accel::detail {

/// Frees a matrix's memory. `is_transposed` says that it is inputs x outputs.
void quantize(const at::Tensor& weight, Quantization kind, bool is_transposed);

/// These take a tensor that `quantize` was given.
///
/// Keeps this rank's slice, whose values stay as they are.
void keep_quantized_slice(const at::Tensor& weight, const Layout& layout);
/// Gives it other values. `whole` has the shape of the whole weight.
void assign_quantized(const at::Tensor& weight, const at::Tensor& whole);
/// A tensor that gives the same values in another dtype, and holds no memory either.
at::Tensor quantized_as(const at::Tensor& weight, at::ScalarType dtype);
/// The memory that it holds.
int64_t quantized_bytes(const at::Tensor& weight);

}  // namespace accel::detail
