// Loops over raw CPU memory on LibTorch's threads. `at::parallel_for` is a template that runs
// serially unless its caller is compiled with the OpenMP runtime that LibTorch was.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <cstddef>

#include "base/integers.hpp"

namespace accel::detail {

/// Calls `work` on disjoint ranges that make up `elements`, in parallel if there are many.
void for_each_range(Range elements, c10::function_ref<void(Range)> work);

/// Calls `work` with the index of each row, in parallel if the rows have many elements in all.
void for_each_row(int64_t rows, int64_t row_elements, c10::function_ref<void(int64_t)> work);

void copy_bytes(void* target, const void* source, int64_t bytes);

/// Copies `elements`, counted in memory order, between dense tensors of one shape, dtype and memory
/// order. On the CPU this is `memcpy`, which unlike `copy_` need not first fetch the target's cache
/// lines from the core that last read them.
void copy_elements(const at::Tensor& target, const at::Tensor& source, Range elements);

}  // namespace accel::detail
