#pragma once

#include "comm/communicator.hpp"

namespace accel::detail {

/// Whether this is the minimum or maximum of floating values. NaN must win there, as it does in
/// `torch::maximum`, but MPI and NCCL drop it.
bool is_floating_extreme(const at::Tensor& tensor, ReduceOp op);

/// Reduces such a tensor through a maximum of integers.
void reduce_extreme(Communicator& ranks, const at::Tensor& tensor, ReduceOp op);

}  // namespace accel::detail
