#include "config/settings.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <limits>

#include "base/home.hpp"
#include "base/regex.hpp"
#include "base/report.hpp"
#include "base/text.hpp"
#include "config/config.hpp"
#include "config/values.hpp"

namespace accel::detail {
namespace {

// In the order of `LoggerType`.
constexpr std::array<std::string_view, 3> tracker_names{"tensorboard", "jsonl", "mlflow"};

// An option as config text. An enum lists its values in the order of its key's choices.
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

// An item that is not a whole number becomes -1.
std::vector<int64_t> numbers_of(const Config& config, std::string_view id) {
  std::vector<int64_t> numbers;
  for (const auto& item : split(config.text(id), ','))
    numbers.push_back(parse_integer(item).value_or(-1));
  return numbers;
}

std::vector<std::string> trackers_of(const Config& config) {
  auto names = split(lower_case(config.text("log_with")), ',');
  std::erase_if(names, [](const auto& name) {
    return name == "none" || !parse_boolean(name).value_or(true);
  });
  return names;
}

// Accelerate's manual writes them as a Python tuple.
std::vector<std::string> fp8_overrides(const Config& config) {
  std::string text = config.text("fp8_config.override_linear_precision");
  std::erase_if(text, [](char letter) { return letter == '(' || letter == ')'; });
  return split(text, ',');
}

// An entry that is wrong has the style `Automatic`. The words are transformers'.
std::vector<std::pair<std::string, CutStyle>> styles_of(const Config& config) {
  using enum CutStyle;
  static const std::map<std::string, CutStyle> words{{"colwise", Columns},
                                                     {"colwise_gather_output", Columns},
                                                     {"rowwise", Rows},
                                                     {"rowwise_split_input", Rows},
                                                     {"embedding_rowwise", Rows},
                                                     {"replicate", Whole},
                                                     {"replicated_with_grad_allreduce", Whole}};
  std::vector<std::pair<std::string, CutStyle>> styles;
  for (const auto& entry : split(config.text("tp_plan"), ',')) {
    const auto sides = split(entry, '=');
    const bool is_right =
        sides.size() == 2 && !sides[0].empty() && words.contains(lower_case(sides[1]));
    styles.emplace_back(is_right ? sides[0] : entry,
                        is_right ? words.at(lower_case(sides[1])) : Automatic);
  }
  return styles;
}

// The reverse of `text_of`.
template <typename Field>
void read_field(const Config& config, std::string_view id, Field& field) {
  if constexpr (std::is_enum_v<Field>) {
    field = choice_of<Field>(config, id);
  } else if constexpr (std::is_same_v<Field, bool>) {
    field = config.is_true(id);
  } else if constexpr (std::is_integral_v<Field>) {
    field = config.integer(id);
  } else if constexpr (std::is_same_v<Field, double> || std::is_same_v<Field, Seconds>) {
    field = Field(config.number(id));
  } else if constexpr (std::is_same_v<Field, std::string>) {
    field = config.text(id);
  } else if constexpr (std::is_same_v<Field, std::vector<std::string>>) {
    field = split(config.text(id), ',');
  } else if constexpr (std::is_same_v<Field, decltype(styles_of(config))>) {
    field = styles_of(config);
  } else if constexpr (std::is_same_v<Field, std::vector<int64_t>>) {
    field = numbers_of(config, id);
  } else if constexpr (std::is_same_v<Field, std::vector<LoggerType>>) {
    for (size_t index = 0; index < tracker_names.size(); ++index) {
      if (std::ranges::count(trackers_of(config), tracker_names.at(index)) > 0)
        field.push_back(static_cast<LoggerType>(index));
    }
  } else if (config.find(id) != nullptr) {  // A `std::optional`.
    read_field(config, id, field.emplace());
  }
}

// Calls `visit` with each key that has a field of its own in both `Options` and `Settings`.
void for_each_field(const Options& options, Settings& settings, const auto& visit) {
  visit("gradient_accumulation_steps", options.gradient_accumulation_steps,
        settings.gradient_accumulation_steps);
  visit("gradient_clipping", options.gradient_clipping, settings.gradient_clipping);
  visit("sync_with_dataloader", options.sync_with_dataloader, settings.sync_with_dataloader);
  visit("broadcast_buffers", options.broadcast_buffers, settings.broadcast_buffers);
  visit("bucket_cap_mb", options.bucket_cap_mb, settings.bucket_cap_mb);
  visit("overlap_communication", options.overlap_communication, settings.overlap_communication);
  visit("transport", options.transport, settings.transport);
  visit("timeout", options.timeout, settings.timeout);
  visit("mixed_precision", options.mixed_precision, settings.mixed_precision);
  visit("amp_level", options.amp_level, settings.amp_level);
  visit("scaler_enabled", options.scaler.enabled, settings.scaler.enabled);
  visit("scaler_init_scale", options.scaler.init_scale, settings.scaler.init_scale);
  visit("scaler_growth_factor", options.scaler.growth_factor, settings.scaler.growth_factor);
  visit("scaler_growth_interval", options.scaler.growth_interval, settings.scaler.growth_interval);
  visit("scaler_backoff_factor", options.scaler.backoff_factor, settings.scaler.backoff_factor);
  visit("scaler_backoff_interval", options.scaler.backoff_interval,
        settings.scaler.backoff_interval);
  visit("scaler_min_scale", options.scaler.min_scale, settings.scaler.min_scale);
  visit("scaler_dynamic", options.scaler.dynamic, settings.scaler.dynamic);
  visit("activation_checkpointing", options.activation_checkpointing,
        settings.activation_checkpointing);
  visit("no_recompute_segments", options.no_recompute_segments, settings.no_recompute_segments);
  visit("sync_batch_norm", options.sync_batch_norm, settings.sync_batch_norm);
  visit("compile", options.compile, settings.compile);
  visit("comm_hook", options.comm_hook, settings.comm_hook);
  visit("power_sgd_rank", options.power_sgd_rank, settings.power_sgd_rank);
  visit("power_sgd_start", options.power_sgd_start, settings.power_sgd_start);
  visit("debug", options.debug, settings.debug);
  visit("sharding_strategy", options.sharding_strategy, settings.sharding.strategy);
  visit("dp_shard_size", options.dp_shard_size, settings.sharding.shard_size);
  visit("dp_replicate_size", options.dp_replicate_size, settings.sharding.replicate_size);
  visit("backward_prefetch", options.backward_prefetch, settings.sharding.backward_prefetch);
  visit("forward_prefetch", options.forward_prefetch, settings.sharding.forward_prefetch);
  visit("auto_wrap_policy", options.auto_wrap_policy, settings.sharding.units.policy);
  visit("transformer_layer_cls_to_wrap", options.transformer_layer_cls_to_wrap,
        settings.sharding.units.classes);
  visit("min_num_params", options.min_num_params, settings.sharding.units.min_num_params);
  visit("ignored_modules", options.ignored_modules, settings.sharding.units.ignored_modules);
  visit("total_limit", options.total_limit, settings.checkpoints.total_limit);
  visit("save_on_each_node", options.save_on_each_node, settings.checkpoints.save_on_each_node);
  visit("state_dict_type", options.state_dict_type, settings.checkpoints.state_dict_type);
  visit("async_save", options.async_save, settings.checkpoints.async_save);
  visit("log_with", options.log_with, settings.tracking.log_with);
  visit("log_level", options.log_level, settings.tracking.log_level);
  visit("tp_size", options.tp_size, settings.model_parallel.tensor_size);
  visit("sequence_parallel", options.sequence_parallel, settings.model_parallel.sequence_parallel);
  visit("vocab_parallel_embedding", options.vocab_parallel_embedding,
        settings.model_parallel.vocab_parallel_embedding);
  visit("vocab_parallel_loss", options.vocab_parallel_loss,
        settings.model_parallel.vocab_parallel_loss);
  visit("pp_size", options.pp_size, settings.model_parallel.pipeline_size);
  visit("vpp_size", options.vpp_size, settings.model_parallel.stages_per_rank);
  visit("pipeline_schedule", options.pipeline_schedule, settings.model_parallel.schedule);
  visit("num_micro_batches", options.num_micro_batches, settings.model_parallel.micro_batches);
  visit("tp_plan", options.tp_plan, settings.model_parallel.tensor_plan);
  visit("pp_split_points", options.pp_split_points, settings.model_parallel.split_points);
  visit("recompute_modules", options.recompute_modules, settings.recompute_modules);
  visit("print_plan", options.print_plan, settings.print_plan);
  visit("cp_size", options.cp_size, settings.model_parallel.context_size);
  visit("cp_comm_strategy", options.cp_comm_strategy, settings.model_parallel.context_strategy);
  visit("sp_size", options.sp_size, settings.model_parallel.ulysses_size);
  visit("quantize_frozen", options.quantize_frozen, settings.quantize_frozen);
  visit("save_frozen_weights", options.save_frozen_weights,
        settings.checkpoints.save_frozen_weights);
  visit("qat", options.qat.enabled, settings.qat.enabled);
  visit("qat_weight_bits", options.qat.weight_bits, settings.qat.weight_bits);
  visit("qat_activation_bits", options.qat.activation_bits, settings.qat.activation_bits);
  visit("qat_channel_wise", options.qat.channel_wise, settings.qat.is_channel_wise);
  visit("qat_skip_modules", options.qat.skip_modules, settings.qat.skipped);
  visit("fp8_config.format", options.fp8_format, settings.fp8.format);
  visit("amp_white_list", options.amp_white_list, settings.casts.white_list);
  visit("amp_black_list", options.amp_black_list, settings.casts.black_list);
  visit("amp_black_weights", options.amp_black_weights, settings.casts.black_weights);
  visit("amp_guard", options.amp_guard, settings.casts.needs_guard);
  visit("amp_promote", options.amp_promote, settings.casts.promotes);
  visit("sum_over_ranks", options.sum_over_ranks, settings.sum_over_ranks);
  visit("sum_over_micro_batches", options.sum_over_micro_batches, settings.sum_over_micro_batches);
}

void check_model_plan(Config& config) {
  for (const auto& [entry, style] : styles_of(config)) {
    if (style != CutStyle::Automatic) continue;
    config.add_error(
        fmt::format("{} has the entry '{}', but needs NAME=colwise, NAME=rowwise or NAME=replicate",
                    config.find("tp_plan")->origin.place, printable(entry)));
  }
  const auto points = std::ssize(split(config.text("pp_split_points"), ','));
  const int64_t stages = config.integer("pp_size") * config.integer("vpp_size");
  if (points > 0 && config.integer("pp_size") > 1 && points != stages - 1) {
    config.add_error(fmt::format("{} has {} names, but {} stages need {}",
                                 config.find("pp_split_points")->origin.place, points, stages,
                                 stages - 1));
  }
  if (config.integer("cp_size") > 1 && config.integer("sp_size") > 1) {
    config.add_error(fmt::format("{} and {} both divide the sequence. Set one of them to 1",
                                 config.find("cp_size")->origin.place,
                                 config.find("sp_size")->origin.place));
  }
}

// Only the ranks check keys against each other, since the program's `Options` may set one of them.
void check_combinations(Config& config) {
  check_model_plan(config);
  if (config.text("amp_level") != "o1" && config.text("mixed_precision") == "no") {
    config.add_error(fmt::format("{} is {}, which needs mixed_precision fp16 or bf16",
                                 config.find("amp_level")->origin.place, config.text("amp_level")));
  }
  if (config.is_true("qat") && config.text("mixed_precision") == "fp8") {
    config.add_error(
        fmt::format("{} rounds linear layers to integers, so they cannot also run in fp8",
                    config.find("qat")->origin.place));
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
  if (interleaves != config.text(schedule.id).ends_with("VPP")) {
    config.add_error(fmt::format(
        "{} is {} and vpp_size is {}, but VPP and ZBVPP need a vpp_size above 1, and the other "
        "schedules 1",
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

// The settings on which all ranks must agree.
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

// Sets the fields that have no option of their own, or whose default depends on other keys.
void derive_fields(const Config& config, const Options& options, Settings& settings) {
  const auto is_set = [&](std::string_view id) { return config.find(id) != nullptr; };
  read_field(config, "seed", settings.seed);
  read_field(config, "device", settings.device.kind);
  read_field(config, "gpu_ids", settings.device.gpu_ids);
  if (!is_set("scaler_enabled")) settings.scaler.enabled = config.text("mixed_precision") == "fp16";
  if (!is_set("num_micro_batches"))
    settings.model_parallel.micro_batches = config.integer("pp_size");
  read_field(config, "fp8_config.margin", settings.fp8.margin);
  read_field(config, "fp8_config.use_autocast_during_eval", settings.fp8.acts_in_evaluation);
  std::ranges::transform(fp8_overrides(config), settings.fp8.keeps_16_bits.begin(),
                         [](const std::string& item) { return parse_boolean(item) == true; });
  settings.sharding.offloads =
      config.is_true("offload_params") || config.is_true("offload_optimizer");
  UnitSettings& units = settings.sharding.units;
  units.is_unit = options.is_unit;
  if (!units.policy && !units.classes.empty())
    units.policy = AutoWrapPolicy::TRANSFORMER_BASED_WRAP;
  if (!units.policy && is_set("min_num_params")) units.policy = AutoWrapPolicy::SIZE_BASED_WRAP;

  // Paths in `Options` bypass the config, which would trim one that ends with a space.
  const auto project = options.project_dir.value_or(config.text("project_dir"));
  const auto logs = options.logging_dir.value_or(config.text("logging_dir"));
  settings.checkpoints.project_dir = project;
  settings.tracking.logging_dir = expand_home(logs.empty() ? project / "logs" : logs);

  settings.deepspeed = claims_of(config);
  settings.joined_batches =
      std::max<int64_t>(config.integer("megatron_lm_config.num_micro_batches"), 1);
  settings.description = describe(config);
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
  for (const char* id : {"qat_weight_bits", "qat_activation_bits"})
    require(id, config.integer(id) >= 2 && config.integer(id) <= 16, "from 2 to 16");
  require("fp8_config.margin", config.integer("fp8_config.margin") <= 16, "at most 16");
  const auto overrides = fp8_overrides(config);
  const auto is_boolean = [](const std::string& item) { return parse_boolean(item).has_value(); };
  require(
      "fp8_config.override_linear_precision",
      overrides.empty() || (overrides.size() == 3 && std::ranges::all_of(overrides, is_boolean)),
      "three values, each true or false");
  require("vpp_size", config.integer("vpp_size") <= 1024, "at most 1024");
  require("scaler_min_scale", config.number("scaler_min_scale") <= Float::max(), "a float32");
  require("scaler_growth_factor", config.number("scaler_growth_factor") > 1, "above 1");
  require("scaler_backoff_factor", config.number("scaler_backoff_factor") < 1, "below 1");
  const std::string problem = regex_problem(config.text("ignored_modules"));
  require("ignored_modules", problem.empty(), "a regular expression: " + problem);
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
  const auto take = [&](std::string_view id, const auto& option) {
    if (!option) return;
    const Key& key = key_named(id);
    config.unset(key);  // An empty list wins too.
    config.set(key, text_of(key, *option), {.place = fmt::format("the option {}", id)});
  };
  Settings settings;
  for_each_field(options, settings,
                 [&](const char* id, const auto& option, const auto&) { take(id, option); });
  take("offload_params", options.offload_params);
  take("offload_optimizer", options.offload_optimizer);
  if (options.cpu) take("device", std::optional(*options.cpu ? DeviceKind::Cpu : DeviceKind::Auto));
  check_ranges(config);
  check_combinations(config);
  config.check();
  fail_on(config.refusals());

  for_each_field(options, settings,
                 [&](const char* id, const auto&, auto& field) { read_field(config, id, field); });
  derive_fields(config, options, settings);
  return settings;
}

}  // namespace accel::detail
