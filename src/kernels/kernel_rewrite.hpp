#pragma once

#include "rewrite/rewrite.hpp"

namespace accel::detail {

enum class KernelUse : std::uint8_t {
  None,  ///< On a GPU, where the rewrite only tells exported models to capture themselves.
  Loss,  ///< Outside a prepared model: only `cross_entropy`.
  MixedPrecision,  ///< All but products, convolutions and embeddings, which autocast must see.
  Float32,
};

/// The part of `compile` that needs no graph: gives single operators to accel's kernels, and drops
/// an attention mask that hides nothing or is causal. From its first call until it is destroyed,
/// the memory of freed CPU tensors is kept for new ones.
std::shared_ptr<const Rewrite> make_kernel_rewrite(KernelUse use);

}  // namespace accel::detail
