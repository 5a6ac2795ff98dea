#pragma once

#include <accel/options.hpp>

#include <cstdint>

namespace accel {

struct MemoryOptions {
  ShardingStrategy sharding_strategy = ShardingStrategy::NO_SHARD;
  /// The ranks that divide one copy of the model.
  int64_t dp_shard_size = 1;
  PrecisionType mixed_precision = PrecisionType::NO;
  AmpLevel amp_level = AmpLevel::O1;
  /// Tensors per weight: 2 for Adam and AdamW, 1 for SGD with momentum, 0 for plain SGD.
  int64_t optimizer_states = 2;
  /// The elements of the largest unit. 0 leaves out `buffers`.
  int64_t largest_unit = 0;
  /// Above 1, a micro-batch's gradients lie beside the window's sum until `step`.
  int64_t gradient_accumulation_steps = 1;
};

/// Bytes per rank. Activations, which depend on the batch, come on top.
struct MemoryEstimate {
  int64_t weights = 0;
  int64_t gradients = 0;
  int64_t optimizer_state = 0;
  /// Gathered weights and gradients on their way to a reduction.
  int64_t buffers = 0;

  [[nodiscard]] int64_t total() const { return weights + gradients + optimizer_state + buffers; }
};

/// What training a float32 model of `num_params` elements takes. Throws for a count below 0 or
/// above 10^16, or options that make no sense.
MemoryEstimate estimate_memory(int64_t num_params, const MemoryOptions& options = {});

}  // namespace accel
