// Compares tensors that all ranks should hold alike. The caller has checked that their shapes
// match.
#pragma once

#include <optional>
#include <vector>

#include "comm/communicator.hpp"

namespace accel::detail {

/// Collective. The places of the tensors whose bits differ between ranks. Only hashes travel.
std::vector<size_t> find_unequal(Communicator& ranks, const std::vector<at::Tensor>& tensors);

/// Collective. The job's rank of the first one whose values are further from the first rank's than
/// `roundings` rounding errors of the largest value. A 16-bit tensor is allowed at most two.
std::optional<int> find_rank_apart(Communicator& ranks, const at::Tensor& tensor, int roundings);

}  // namespace accel::detail
