// `gather` and `reduce` as part of autograd's graph. Their backward is collective: each rank's
// input gets the sum of the gradients that all ranks have for it.
#pragma once

#include <memory>

#include "comm/operations.hpp"

namespace accel::detail {

/// Every autograd node that exchanges gradients between ranks has this in its name.
inline constexpr std::string_view exchange_node_mark = "OverRanks";
/// The autograd nodes of `gather` and `reduce` have this in their names.
inline constexpr std::string_view collective_node_mark = "CollectiveOverRanks";

/// Collective. Concatenates the ranks' tensors on dim 0. A scalar counts as one row.
void gather(const std::shared_ptr<Communicator>& ranks, const Leaves& leaves, FreeSizes free);

/// Gives `result`, which `reduce` computed from `input`, a backward to `input`. For `Min` and `Max`
/// this is collective if `input` requires a gradient, and ranks that tie share the gradient.
at::Tensor attach_reduction(const std::shared_ptr<Communicator>& ranks, at::Tensor result,
                            const at::Tensor& input, ReduceOp op);

}  // namespace accel::detail
