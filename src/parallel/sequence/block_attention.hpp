#pragma once

#include "parallel/sequence/positions.hpp"

namespace accel::detail {

struct BlockAttention {
  std::shared_ptr<const Positions> positions;
  bool is_causal = false;
  double scale = 1;
  /// Whether keys and values pass around a ring, and not to all ranks at once.
  bool by_ring = false;
};

/// Collective in forward and backward. Attention of this rank's queries to one chunk of keys at a
/// time, as in Ring Attention (Liu et al., 2023). Only the rank's own keys and values are kept for
/// backward. The operands have one dtype, and the dims batch, heads, own positions and features.
at::Tensor attend_by_blocks(const BlockAttention& how, const at::Tensor& query,
                            const at::Tensor& key, const at::Tensor& value);

}  // namespace accel::detail
