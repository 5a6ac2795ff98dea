#include "config/settings.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <limits>

#include "base/report.hpp"
#include "base/text.hpp"
#include "config/config.hpp"
#include "config/values.hpp"

namespace accel::detail {
namespace {

// An enum lists its values in the order of its key's choices.
template <typename Value>
std::string text_of(const Key& key, const Value& value) {
  if constexpr (std::is_enum_v<Value>) {
    const auto choices = choices_of(*key.row);
    const auto index = static_cast<size_t>(value);
    return index < choices.size() ? choices[index] : fmt::format("#{}", index);
  } else if constexpr (std::is_same_v<Value, Seconds>) {
    return fmt::to_string(std::min(value, Seconds::max()).count());
  } else if constexpr (std::is_arithmetic_v<Value> || std::is_same_v<Value, std::string>) {
    return fmt::to_string(value);
  } else {
    return fmt::format("{}", fmt::join(value, ","));
  }
}

template <typename Enum>
Enum choice_of(const Config& config, std::string_view id) {
  const auto choices = choices_of(*key_named(id).row);
  return static_cast<Enum>(std::ranges::find(choices, config.text(id)) - choices.begin());
}

std::optional<bool> boolean_of(const Config& config, std::string_view id) {
  return config.find(id) == nullptr ? std::nullopt : std::optional(config.is_true(id));
}

void read_options(Config& config, const Options& options) {
  const auto take = [&](std::string_view id, const auto& option) {
    if (!option) return;
    const Key& key = key_named(id);
    config.unset(key);  // An empty list wins too.
    config.set(key, text_of(key, *option), {.place = fmt::format("the option {}", id)});
  };
  take("gradient_accumulation_steps", options.gradient_accumulation_steps);
  take("gradient_clipping", options.gradient_clipping);
  take("sync_with_dataloader", options.sync_with_dataloader);
  take("broadcast_buffers", options.broadcast_buffers);
  take("bucket_cap_mb", options.bucket_cap_mb);
  take("overlap_communication", options.overlap_communication);
  take("transport", options.transport);
  take("timeout", options.timeout);
  take("mixed_precision", options.mixed_precision);
  take("amp_level", options.amp_level);
  take("scaler_enabled", options.scaler.enabled);
  take("scaler_init_scale", options.scaler.init_scale);
  take("scaler_growth_factor", options.scaler.growth_factor);
  take("scaler_growth_interval", options.scaler.growth_interval);
  take("scaler_backoff_factor", options.scaler.backoff_factor);
  take("scaler_backoff_interval", options.scaler.backoff_interval);
  take("scaler_min_scale", options.scaler.min_scale);
  take("scaler_dynamic", options.scaler.dynamic);
  take("activation_checkpointing", options.activation_checkpointing);
  take("no_recompute_segments", options.no_recompute_segments);
  take("sync_batch_norm", options.sync_batch_norm);
  take("comm_hook", options.comm_hook);
  take("power_sgd_rank", options.power_sgd_rank);
  take("power_sgd_start", options.power_sgd_start);
}

// The launcher cannot check these, since the program may still supply the missing half.
void check_combinations(Config& config) {
  if (config.text("amp_level") == "o2" && config.text("mixed_precision") == "no") {
    config.add_error(fmt::format("{} is o2, which needs mixed_precision fp16 or bf16",
                                 config.find("amp_level")->origin.place));
  }
}

std::string describe(const Config& config) {
  std::vector<std::string> values;
  for (const Key& key : all_keys()) {
    if (!key.row->reaches_ranks || key.id == "timeout" || key.id == "seed") continue;
    values.push_back(fmt::format("{}={}", key.id, config.text(key.id)));
  }
  return fmt::format("{}", fmt::join(values, " "));
}

ScalerSettings scaler_of(const Config& config) {
  return {
      .enabled =
          boolean_of(config, "scaler_enabled").value_or(config.text("mixed_precision") == "fp16"),
      .init_scale = config.number("scaler_init_scale"),
      .growth_factor = config.number("scaler_growth_factor"),
      .growth_interval = config.integer("scaler_growth_interval"),
      .backoff_factor = config.number("scaler_backoff_factor"),
      .backoff_interval = config.integer("scaler_backoff_interval"),
      .min_scale = config.number("scaler_min_scale"),
      .dynamic = config.is_true("scaler_dynamic")};
}

}  // namespace

void check_ranges(Config& config) {
  const auto require = [&](std::string_view id, bool holds, std::string_view need) {
    const Value* value = config.find(id);
    if (holds || value == nullptr) return;
    config.add_error(fmt::format("{} sets {} to {}, but it must be {}", value->origin.place, id,
                                 printable(value->text), need));
  };
  using Float = std::numeric_limits<float>;
  const double scale = config.number("scaler_init_scale");
  require("scaler_init_scale", scale >= Float::min() && scale <= Float::max(), "a float32");
  require("scaler_min_scale", config.number("scaler_min_scale") <= Float::max(), "a float32");
  require("scaler_growth_factor", config.number("scaler_growth_factor") > 1, "above 1");
  require("scaler_backoff_factor", config.number("scaler_backoff_factor") < 1, "below 1");
  require("no_recompute_segments",
          std::ranges::all_of(split(config.text("no_recompute_segments"), ','),
                              [](const auto& item) { return parse_integer(item) >= 0; }),
          "a list of whole numbers from 0");
}

Settings resolve_settings(const Options& options, const Environment& environment) {
  Config config;
  config.read_variables(environment);
  read_options(config, options);
  check_ranges(config);
  check_combinations(config);
  config.check();
  fail_on(config.refusals());

  Settings settings{.gradient_accumulation_steps = config.integer("gradient_accumulation_steps"),
                    .gradient_clipping = config.number("gradient_clipping"),
                    .sync_with_dataloader = config.is_true("sync_with_dataloader"),
                    .broadcast_buffers = config.is_true("broadcast_buffers"),
                    .bucket_cap_mb = config.number("bucket_cap_mb"),
                    .overlap_communication = boolean_of(config, "overlap_communication"),
                    .transport = choice_of<Transport>(config, "transport"),
                    .timeout = Seconds(config.number("timeout")),
                    .mixed_precision = choice_of<PrecisionType>(config, "mixed_precision"),
                    .amp_level = choice_of<AmpLevel>(config, "amp_level"),
                    .scaler = scaler_of(config),
                    .activation_checkpointing = boolean_of(config, "activation_checkpointing"),
                    .sync_batch_norm = config.is_true("sync_batch_norm"),
                    .comm_hook = choice_of<DDPCommunicationHookType>(config, "comm_hook"),
                    .power_sgd_rank = config.integer("power_sgd_rank"),
                    .power_sgd_start = config.integer("power_sgd_start"),
                    .description = describe(config)};
  if (config.find("seed") != nullptr) settings.seed = config.integer("seed");
  for (const auto& item : split(config.text("no_recompute_segments"), ',')) {
    settings.no_recompute_segments.push_back(parse_integer(item).value_or(0));
  }
  return settings;
}

}  // namespace accel::detail
