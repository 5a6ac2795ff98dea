#include "config/settings.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <limits>

#include "base/home.hpp"
#include "base/report.hpp"
#include "base/text.hpp"
#include "config/config.hpp"
#include "config/patterns.hpp"
#include "config/values.hpp"

namespace accel::detail {
namespace {

// In the order of `LoggerType`.
constexpr std::array<std::string_view, 3> tracker_names{"tensorboard", "jsonl", "mlflow"};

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
  } else if constexpr (std::is_same_v<Value, std::vector<LoggerType>>) {
    std::string names = "no";
    for (const LoggerType type : value)
      names += fmt::format(",{}", tracker_names.at(static_cast<size_t>(type)));
    return names;
  } else {
    return fmt::format("{}", fmt::join(value, ","));
  }
}

std::optional<bool> boolean_of(const Config& config, std::string_view id) {
  return config.find(id) == nullptr ? std::nullopt : std::optional(config.is_true(id));
}

// Anything else becomes -1.
std::vector<int64_t> numbers_of(const Config& config, std::string_view id) {
  std::vector<int64_t> numbers;
  for (const auto& item : split(config.text(id), ','))
    numbers.push_back(parse_integer(item).value_or(-1));
  return numbers;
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
  take("sharding_strategy", options.sharding_strategy);
  take("dp_shard_size", options.dp_shard_size);
  take("dp_replicate_size", options.dp_replicate_size);
  take("auto_wrap_policy", options.auto_wrap_policy);
  take("transformer_layer_cls_to_wrap", options.transformer_layer_cls_to_wrap);
  take("min_num_params", options.min_num_params);
  take("ignored_modules", options.ignored_modules);
  take("backward_prefetch", options.backward_prefetch);
  take("forward_prefetch", options.forward_prefetch);

  take("total_limit", options.total_limit);
  take("save_on_each_node", options.save_on_each_node);
  take("state_dict_type", options.state_dict_type);
  take("async_save", options.async_save);
  if (options.cpu) take("device", std::optional(*options.cpu ? DeviceKind::Cpu : DeviceKind::Auto));
  take("offload_params", options.offload_params);
  take("offload_optimizer", options.offload_optimizer);
  take("debug", options.debug);
  take("log_with", options.log_with);
  take("log_level", options.log_level);
  take("tp_size", options.tp_size);
  take("sequence_parallel", options.sequence_parallel);
  take("vocab_parallel_embedding", options.vocab_parallel_embedding);
  take("vocab_parallel_loss", options.vocab_parallel_loss);
  take("pp_size", options.pp_size);
  take("vpp_size", options.vpp_size);
  take("pipeline_schedule", options.pipeline_schedule);
  take("num_micro_batches", options.num_micro_batches);
}

// The launcher cannot check these, since the program may still supply the missing half.
void check_combinations(Config& config) {
  if (config.text("amp_level") == "o2" && config.text("mixed_precision") == "no") {
    config.add_error(fmt::format("{} is o2, which needs mixed_precision fp16 or bf16",
                                 config.find("amp_level")->origin.place));
  }
  if (const Value* size = config.find("dp_shard_size"); size != nullptr && size->text != "1") {
    const Key& strategy = key_named("sharding_strategy");
    if (config.find(strategy) == nullptr) config.set(strategy, "FULL_SHARD", size->origin);
    if (config.text(strategy.id) == "NO_SHARD") {
      config.add_error(fmt::format("{} is {}, but {} is NO_SHARD", size->origin.place, size->text,
                                   config.find(strategy)->origin.place));
    }
  }
  const Key& schedule = key_named("pipeline_schedule");
  const bool interleaves = config.integer("vpp_size") > 1;
  if (interleaves && config.find(schedule) == nullptr)
    config.set(schedule, "VPP", config.find("vpp_size")->origin);
  if (interleaves != (config.text(schedule.id) == "VPP")) {
    config.add_error(fmt::format(
        "{} is {} and vpp_size is {}, but VPP needs a vpp_size above 1, and the other schedules 1",
        config.find(schedule)->origin.place, config.text(schedule.id), config.text("vpp_size")));
  }
  for (const char* id : {"offload_params", "offload_optimizer"}) {
    if (!config.is_true(id) || config.text("sharding_strategy") != "NO_SHARD") continue;
    config.add_error(fmt::format("{} moves shards to host memory, so it needs a sharding_strategy",
                                 config.find(id)->origin.place));
  }
  if (config.text("comm_hook") != "no" && config.text("sharding_strategy") != "NO_SHARD") {
    config.add_error(fmt::format("{} compresses whole gradients, so it needs NO_SHARD, not {}",
                                 config.find("comm_hook")->origin.place,
                                 config.text("sharding_strategy")));
  }
}

DeepSpeedClaims claims_of(const Config& config) {
  DeepSpeedClaims claims;
  for (const Key& key : all_keys()) {
    const Value* value = config.find(key);
    if (value == nullptr || !key.id.starts_with(deepspeed_json)) continue;
    claims[key.id.substr(deepspeed_json.size() + 1)] = value->text;
  }
  return claims;
}

std::string describe(const Config& config) {
  std::vector<std::string> values;
  for (const Key& key : all_keys()) {
    constexpr std::array own{"timeout", "seed",     "project_dir", "device",
                             "gpu_ids", "log_with", "logging_dir"};
    const bool may_differ = std::ranges::count(own, key.id) > 0;
    if (!key.row->reaches_ranks || may_differ) continue;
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

ShardingSettings sharding_of(const Config& config, const Options& options) {
  ShardingSettings sharding{
      .strategy = choice_of<ShardingStrategy>(config, "sharding_strategy"),
      .shard_size = config.integer("dp_shard_size"),
      .replicate_size = config.integer("dp_replicate_size"),
      .units = {.classes = split(config.text("transformer_layer_cls_to_wrap"), ','),
                .min_num_params = config.integer("min_num_params"),
                .is_unit = options.is_unit,
                .ignored_modules = config.text("ignored_modules")},
      .forward_prefetch = boolean_of(config, "forward_prefetch"),
      .offloads = config.is_true("offload_params") || config.is_true("offload_optimizer")};
  if (config.find("backward_prefetch") != nullptr) {
    sharding.backward_prefetch = choice_of<BackwardPrefetch>(config, "backward_prefetch");
  }
  if (config.find("auto_wrap_policy") != nullptr) {
    sharding.units.policy = choice_of<AutoWrapPolicy>(config, "auto_wrap_policy");
  } else if (!sharding.units.classes.empty()) {
    sharding.units.policy = AutoWrapPolicy::TRANSFORMER_BASED_WRAP;
  } else if (config.find("min_num_params") != nullptr) {
    sharding.units.policy = AutoWrapPolicy::SIZE_BASED_WRAP;
  }
  return sharding;
}

ModelParallelSettings model_parallel_of(const Config& config) {
  const bool has_count = config.find("num_micro_batches") != nullptr;
  return {.tensor_size = config.integer("tp_size"),
          .sequence_parallel = config.is_true("sequence_parallel"),
          .vocab_parallel_embedding = config.is_true("vocab_parallel_embedding"),
          .vocab_parallel_loss = config.is_true("vocab_parallel_loss"),
          .pipeline_size = config.integer("pp_size"),
          .stages_per_rank = config.integer("vpp_size"),
          .schedule = choice_of<PipelineSchedule>(config, "pipeline_schedule"),
          .micro_batches = config.integer(has_count ? "num_micro_batches" : "pp_size")};
}

CheckpointSettings checkpoints_of(const Config& config, const Options& options) {
  // The config would trim a path that ends with a space.
  CheckpointSettings checkpoints{
      .project_dir = options.project_dir.value_or(config.text("project_dir")),
      .save_on_each_node = config.is_true("save_on_each_node"),
      .state_dict_type = choice_of<StateDictType>(config, "state_dict_type"),
      .async_save = config.is_true("async_save")};
  if (config.find("total_limit") != nullptr)
    checkpoints.total_limit = config.integer("total_limit");
  return checkpoints;
}

std::vector<std::string> trackers_of(const Config& config) {
  auto names = split(lower_case(config.text("log_with")), ',');
  std::erase_if(names, [](const auto& name) {
    return name == "none" || !parse_boolean(name).value_or(true);
  });
  return names;
}

TrackingSettings tracking_of(const Config& config, const Options& options) {
  TrackingSettings tracking{.logging_dir = options.logging_dir.value_or(config.text("logging_dir")),
                            .log_level = choice_of<LogLevel>(config, "log_level")};
  if (tracking.logging_dir.empty())
    tracking.logging_dir = options.project_dir.value_or(config.text("project_dir")) / "logs";
  tracking.logging_dir = expand_home(tracking.logging_dir);
  for (size_t index = 0; index < tracker_names.size(); ++index) {
    if (std::ranges::count(trackers_of(config), tracker_names.at(index)) > 0)
      tracking.log_with.push_back(static_cast<LoggerType>(index));
  }
  return tracking;
}

}  // namespace

int zero_stage(ShardingStrategy strategy) {
  if (strategy == ShardingStrategy::HYBRID_SHARD) return 3;
  return strategy == ShardingStrategy::HYBRID_SHARD_ZERO2 ? 2 : static_cast<int>(strategy);
}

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
  require("vpp_size", config.integer("vpp_size") <= 1024, "at most 1024");
  require("scaler_min_scale", config.number("scaler_min_scale") <= Float::max(), "a float32");
  require("scaler_growth_factor", config.number("scaler_growth_factor") > 1, "above 1");
  require("scaler_backoff_factor", config.number("scaler_backoff_factor") < 1, "below 1");
  require("ignored_modules", is_usable_pattern(config.text("ignored_modules")),
          fmt::format("a regular expression of at most {} characters, with its counted repeats "
                      "written out",
                      longest_pattern));
  const auto is_tracker = [](const auto& name) {
    return std::ranges::count(tracker_names, name) > 0;
  };
  require("log_with", std::ranges::all_of(trackers_of(config), is_tracker),
          "among tensorboard, jsonl and mlflow. docs/tracking.md shows how other tools read those");
  for (const char* id : {"no_recompute_segments", "gpu_ids"}) {
    require(id, std::ranges::all_of(numbers_of(config, id), [](int64_t item) { return item >= 0; }),
            "a list of whole numbers from 0");
  }
}

LogLevel resolve_log_level(const Environment& environment) {
  Config config;
  config.read_variables(environment);
  config.check();
  return choice_of<LogLevel>(config, "log_level");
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
                    .no_recompute_segments = numbers_of(config, "no_recompute_segments"),
                    .sync_batch_norm = config.is_true("sync_batch_norm"),
                    .comm_hook = choice_of<DDPCommunicationHookType>(config, "comm_hook"),
                    .power_sgd_rank = config.integer("power_sgd_rank"),
                    .power_sgd_start = config.integer("power_sgd_start"),
                    .sharding = sharding_of(config, options),
                    .model_parallel = model_parallel_of(config),
                    .checkpoints = checkpoints_of(config, options),
                    .tracking = tracking_of(config, options),
                    .device = {.kind = choice_of<DeviceKind>(config, "device"),
                               .gpu_ids = numbers_of(config, "gpu_ids")},
                    .debug = config.is_true("debug"),
                    .description = describe(config)};
  if (config.find("seed") != nullptr) settings.seed = config.integer("seed");
  settings.deepspeed = claims_of(config);
  settings.joined_batches =
      std::max<int64_t>(config.integer("megatron_lm_config.num_micro_batches"), 1);
  return settings;
}

}  // namespace accel::detail
