#pragma once

#include "comm/communicator.hpp"

namespace accel::detail {

/// Whether this is the minimum or maximum of floating values. NaN must win there, as it does in
/// `torch::maximum`, but MPI and NCCL drop it.
bool is_floating_extreme(const at::Tensor& tensor, ReduceOp op);

/// Collective. All-reduces a floating minimum or maximum as a maximum of integers, so NaN wins.
void reduce_extreme(Communicator& ranks, const at::Tensor& tensor, ReduceOp op);

}  // namespace accel::detail
