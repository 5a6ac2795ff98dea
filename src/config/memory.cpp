#include <accel/memory.hpp>

#include "base/integers.hpp"
#include "base/report.hpp"
#include "config/settings.hpp"

namespace accel {

MemoryEstimate estimate_memory(int64_t num_params, const MemoryOptions& options) {
  const auto require = [](std::string_view name, int64_t value, int64_t least, int64_t most) {
    if (value >= least && value <= most) return;
    detail::fail("estimate_memory() needs {} from {} to {}, not {}", name, least, most, value);
  };
  require("a num_params", num_params, 0, 10'000'000'000'000'000);
  require("a dp_shard_size", options.dp_shard_size, 1, 1'000'000'000);
  require("optimizer_states", options.optimizer_states, 0, 100);
  require("a largest_unit", options.largest_unit, 0, num_params);

  constexpr int64_t half_bytes = 2;
  const bool has_precision = options.mixed_precision != PrecisionType::NO;
  const bool is_narrow = has_precision && options.amp_level == AmpLevel::O3;
  const int64_t float_bytes = is_narrow ? half_bytes : 4;
  const int stage = options.dp_shard_size > 1 ? detail::zero_stage(options.sharding_strategy) : 0;
  const int64_t whole = num_params;
  const int64_t part = stage > 0 ? detail::divide_up(whole, options.dp_shard_size) : whole;
  const bool is_mixed = has_precision && !is_narrow;

  MemoryEstimate estimate{.gradients = float_bytes * (stage == 1 ? whole + part : part),
                          .optimizer_state = float_bytes * part * options.optimizer_states};
  if (options.gradient_accumulation_steps > 1)
    estimate.gradients += float_bytes * (stage >= 2 ? part : whole);
  if (stage == 3) {
    estimate.weights = float_bytes * part;
    // The current unit, the one before it and a prefetched one.
    estimate.buffers = 3 * (is_mixed ? half_bytes : float_bytes) * options.largest_unit;
  } else {
    const bool has_masters = is_mixed && options.amp_level == AmpLevel::O2;
    // At level o1, autocast's copies live until backward.
    estimate.weights =
        (float_bytes * (has_masters ? part : whole)) + (is_mixed ? half_bytes * whole : 0);
  }
  if (stage >= 2) estimate.buffers += float_bytes * options.largest_unit;
  return estimate;
}

}  // namespace accel
