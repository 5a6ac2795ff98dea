#pragma once

#include <accel/options.hpp>

#include <cstdint>

namespace accel {

struct MemoryOptions {
  ShardingStrategy sharding_strategy = ShardingStrategy::NO_SHARD;
  /// The number of ranks that one copy of the model is sharded across.
  int64_t dp_shard_size = 1;
  PrecisionType mixed_precision = PrecisionType::NO;
  AmpLevel amp_level = AmpLevel::O1;
  /// State tensors per weight: 2 for Adam and AdamW, 1 for SGD with momentum, 0 for plain SGD.
  int64_t optimizer_states = 2;
  /// The number of elements in the largest sharding unit. With 0, `MemoryEstimate::buffers` is 0.
  int64_t largest_unit = 0;
  /// Above 1, the estimate includes a second set of gradients: a micro-batch's are kept apart from
  /// the accumulated ones until `step`.
  int64_t gradient_accumulation_steps = 1;
};

/// Bytes per rank. Activations, which depend on the batch, are not included.
struct MemoryEstimate {
  int64_t weights = 0;
  int64_t gradients = 0;
  int64_t optimizer_state = 0;
  /// Temporary memory for gathered weights, and for gradients that wait to be reduced.
  int64_t buffers = 0;

  [[nodiscard]] int64_t total() const { return weights + gradients + optimizer_state + buffers; }
};

/// Estimates the memory for training a float32 model with `num_params` parameters. Throws if
/// `num_params` is below 0 or above 10^16, or if an option is out of range.
MemoryEstimate estimate_memory(int64_t num_params, const MemoryOptions& options = {});

}  // namespace accel
