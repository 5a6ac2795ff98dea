#pragma once

#include "parallel/sequence/positions.hpp"

namespace accel::detail {

/// How ranks that divide a sequence compute attention.
enum class AttentionExchange : std::uint8_t {
  Gather,  ///< Each gets all keys and values at once.
  Ring,    ///< Each gets one rank's keys and values at a time.
  Heads,   ///< Each gets all positions of some heads, as in Ulysses (Jacobs et al., 2023).
};

/// The arguments of `scaled_dot_product_attention`. Only the mask has all positions.
struct AttentionCall {
  at::Tensor query, key, value;
  std::optional<at::Tensor> mask{};
  double dropout = 0;
  bool is_causal = false;
  std::optional<double> scale{};
};

/// Collective in forward and backward. Returns the result for this rank's positions.
at::Tensor attend_across_ranks(const std::shared_ptr<const Positions>& positions,
                               AttentionExchange exchange, AttentionCall call);

}  // namespace accel::detail
