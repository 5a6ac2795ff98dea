// Compares tensors that should be equal on all ranks. The caller has checked their shapes.
#pragma once

#include <optional>
#include <vector>

#include "comm/communicator.hpp"

namespace accel::detail {

/// Collective. The indices of the tensors whose bits differ between ranks. Only hashes travel.
std::vector<size_t> find_unequal(Communicator& ranks, const std::vector<at::Tensor>& tensors);

/// Collective. The first rank, numbered as in the job, whose tensor differs from the first rank's
/// by more than `roundings` rounding errors of the largest value (at most two for a 16-bit dtype).
std::optional<int> find_rank_apart(Communicator& ranks, const at::Tensor& tensor, int roundings);

}  // namespace accel::detail
