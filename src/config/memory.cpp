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

  constexpr int64_t wide = 4;
  constexpr int64_t narrow = 2;
  const int stage = options.dp_shard_size > 1 ? detail::zero_stage(options.sharding_strategy) : 0;
  const int64_t whole = num_params;
  const int64_t part = stage > 0 ? detail::divide_up(whole, options.dp_shard_size) : whole;
  const bool is_mixed = options.mixed_precision != PrecisionType::NO;

  MemoryEstimate estimate{.gradients = wide * (stage == 1 ? whole + part : part),
                          .optimizer_state = wide * part * options.optimizer_states};
  if (options.gradient_accumulation_steps > 1)
    estimate.gradients += wide * (stage >= 2 ? part : whole);
  if (stage == 3) {
    estimate.weights = wide * part;
    // The current unit, the one before it and a prefetched one.
    estimate.buffers = 3 * (is_mixed ? narrow : wide) * options.largest_unit;
  } else {
    const bool has_masters = is_mixed && options.amp_level == AmpLevel::O2;
    // At level o1, autocast's copies live until backward.
    estimate.weights = (wide * (has_masters ? part : whole)) + (is_mixed ? narrow * whole : 0);
  }
  if (stage >= 2) estimate.buffers += wide * options.largest_unit;
  return estimate;
}

}  // namespace accel
