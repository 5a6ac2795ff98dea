#include "config/reading/resolve.hpp"

#include <cmath>
#include <set>

#include "base/build.hpp"
#include "base/report.hpp"
#include "base/text.hpp"
#include "config/reading/files.hpp"
#include "config/reading/torchrun.hpp"
#include "config/settings.hpp"
#include "config/values.hpp"

namespace accel::detail {
namespace {

constexpr std::string_view json_file = "deepspeed_config.deepspeed_config_file";

// Sets the key `id` because of `source`, so that messages name the place of `source`.
void derive(Config& config, std::string_view id, std::string_view text, const Value& source) {
  Origin origin = source.origin;
  origin.is_translated = true;
  config.set(key_named(id), text, origin);
}

void ignore(Config& config, std::string_view id, std::string_view reason) {
  const Value* value = config.find(id);
  if (value == nullptr) return;
  config.add_notice(fmt::format("{} is ignored: {}", value->origin.place, reason));
  config.unset(key_named(id));
}

void read_files(Config& config, const Arguments& arguments, const Environment& environment) {
  std::filesystem::path path = arguments.config_file;
  // As in Accelerate, --cpu skips the default file, which most often describes GPUs.
  if (path.empty() && !arguments.no_default_config && !config.is_true("use_cpu")) {
    std::error_code ignored;
    path = default_config_path(environment);
    if (!exists(path, ignored)) path.clear();
  }
  if (!path.empty()) read_file_into(config, path, "", Level::File);
  if (!arguments.strategy_file.empty()) {
    read_file_into(config, arguments.strategy_file, "strategy", Level::FlagFile);
  }
  const Value* json = config.find(json_file);
  if (json == nullptr) return;
  if (json->origin.level == Level::Flag) {
    config.set(key_named("distributed_type"), "DEEPSPEED",
               {.level = Level::Implied, .place = json->origin.place, .is_translated = true});
  }
  if (!config.applies(key_named(json_file))) return;
  if (std::error_code ignored; !std::filesystem::exists(json->text, ignored)) {
    return config.add_error(fmt::format("{} names {}, which does not exist", json->origin.place,
                                        printable(json->text)));
  }
  read_file_into(config, json->text, deepspeed_json, std::min(json->origin.level, Level::FlagFile));
}

// The key that Accelerate reads in place of `key`. Empty if it reads `key` itself.
std::string_view superseded_by(const Config& config, const Key& key) {
  const auto is_set = [&](std::string_view id) { return config.find(id) != nullptr; };
  const bool version_2 = config.text("fsdp_config.version") == "2";
  if (key.id == "fp16" && is_set("mixed_precision") &&
      config.find("mixed_precision")->origin.level >= Level::File) {
    return "mixed_precision";
  }
  if (key.id == "fsdp_config.sharding_strategy" && version_2) return "fsdp_reshard_after_forward";
  if (key.id == "fsdp_config.reshard_after_forward" && !version_2 &&
      (is_set("fsdp_config.sharding_strategy") || parse_boolean(config.text(key.id)).has_value())) {
    return "fsdp_sharding_strategy";
  }
  // A JSON file has its own defaults.
  if (key.section->path == "deepspeed_config" && !is_set(key.id) && is_set(json_file)) {
    return "deepspeed_config_file";
  }
  return {};
}

void translate_keys(Config& config) {
  for (const Key& key : all_keys()) {
    if (key.row->target.empty() || !config.applies(key)) continue;
    if (!superseded_by(config, key).empty()) continue;
    const Key& target = key_named(key.row->target);
    const std::string text = translate(*key.row, config.text(key.id));
    const Value* value = config.find(key);
    if (value == nullptr && (key.section->gate.empty() || is_default(target, text))) continue;
    Origin origin = value != nullptr
                        ? value->origin
                        : Origin{.level = Level::Implied, .place = "the default of " + key.label()};
    origin.is_translated = true;
    config.set(target, text, origin);
  }
}

// DeepSpeed's `loss_scale` says both what the scale is and whether it changes.
void translate_deepspeed_scale(Config& config) {
  const Key& fixed = key_named("deepspeed_json.fp16.loss_scale");
  const Key& power = key_named("deepspeed_json.fp16.initial_scale_power");
  if (!config.applies(fixed)) return;
  const bool is_fixed = config.number(fixed.id) > 0;
  const Value* value = config.find(is_fixed ? fixed : power);
  if (value == nullptr) return;
  derive(config, "scaler_init_scale",
         is_fixed ? value->text : fmt::to_string(std::exp2(config.number(power.id))), *value);
  if (is_fixed) derive(config, "scaler_dynamic", "false", *value);
}

void apply_tool_defaults(Config& config) {
  const Key& version = key_named("fsdp_config.version");
  if (config.applies(version) && config.text(version.id) == "2") {
    config.set(key_named("state_dict_type"), "SHARDED_STATE_DICT",
               {.level = Level::Implied, .place = "the default of fsdp_version 2"});
  }
  const Key& batches = key_named("megatron_lm_config.num_micro_batches");
  if (const Value* value = config.find(batches); value != nullptr && config.applies(batches)) {
    derive(config, "num_micro_batches", value->text, *value);
  }
  const Value* json = config.find(json_file);
  if (json != nullptr && config.applies(key_named(json_file)) &&
      config.find("gradient_clipping") == nullptr) {
    config.add_notice(fmt::format(
        "{} has no gradient_clipping, so nothing is clipped. DeepSpeed clips at 1 from version "
        "0.19.3 on. Set the key to choose.",
        printable(json->text)));
  }
}

// Accelerate reads DeepSpeed's hostfile only to start the ranks of several machines from one.
void drop_unused_hostfile(Config& config) {
  const Key& key = key_named("deepspeed_config.deepspeed_hostfile");
  if (!config.applies(key)) return;
  const Value* hostfile = config.find(key);
  const bool has_several = config.find("num_machines") != nullptr
                               ? config.integer("num_machines") > 1
                               : hostfile != nullptr && hostfile->origin.level == Level::Flag;
  const auto launcher = lower_case(config.text("deepspeed_config.deepspeed_multinode_launcher"));
  if (has_several && launcher != "standard" && launcher != "nossh") return;
  for (const char* name : {"hostfile", "exclusion_filter", "inclusion_filter"}) {
    ignore(config, fmt::format("deepspeed_config.deepspeed_{}", name),
           has_several ? "each machine runs its own launcher" : "num_machines is 1");
  }
}

// Must run before `keep_to_one_process`, which sets MULTI_CPU to mean several ranks on any device.
void translate_device(Config& config) {
  const std::string type = config.text("distributed_type");
  const bool use_cpu = config.is_true("use_cpu");
  if (!use_cpu && type != "MULTI_CPU" && type != "MULTI_GPU") return;
  derive(config, "device", use_cpu || type == "MULTI_CPU" ? "cpu" : "cuda",
         *config.find(use_cpu ? "use_cpu" : "distributed_type"));
}

// Under NO, Accelerate starts one process whatever the file's counts, unless mpirun has a hostfile.
// A flag that asks for more beats the file.
void keep_to_one_process(Config& config) {
  const Value* type = config.find("distributed_type");
  if (type == nullptr || type->text != "NO") return;
  const auto asks_for_more = [&](std::string_view id) {
    const Value* value = config.find(id);
    return value != nullptr && value->text != "1" && value->origin.level == Level::Flag;
  };
  if (asks_for_more("num_processes")) {
    config.set(key_named("distributed_type"), "MULTI_CPU", config.find("num_processes")->origin);
    return;
  }
  const Value* each = config.find("nproc_per_node");
  if ((each != nullptr && each->origin.level >= Level::File) || asks_for_more("num_machines") ||
      config.find("mpirun_config.hostfile") != nullptr) {
    return;
  }
  for (const char* id : {"num_processes", "nproc_per_node", "num_machines"}) {
    if (config.text(id) != "1") ignore(config, id, "distributed_type NO means one process");
  }
  derive(config, "num_processes", "1", *type);
}

// A section such as `fsdp_config` would go unused without a type. Accelerate refuses that too.
void require_type_for_sections(Config& config) {
  if (config.find("distributed_type") != nullptr) return;
  for (const Key& key : all_keys()) {
    const Value* value = config.find(key);
    if (value == nullptr || value->origin.level != Level::File ||
        !key.section->gate.starts_with("distributed_type=")) {
      continue;
    }
    return config.add_error(fmt::format("{} needs a distributed_type, such as {}",
                                        value->origin.place, split(key.section->gate, '=')[1]));
  }
}

void check_contradictions(Config& config) {
  const auto forbid = [&](std::string_view one, std::string_view other, std::string_view why) {
    const Value* first = config.find(one);
    const Value* second = config.find(other);
    if (first == nullptr || second == nullptr || first->origin.level != second->origin.level)
      return;
    config.add_error(
        fmt::format("{} contradicts {}: {}", first->origin.place, second->origin.place, why));
  };
  const std::string type = config.text("distributed_type");
  const int64_t ranks = config.integer("num_processes");
  const int64_t machines = config.integer("num_machines");
  if (ranks < machines) forbid("num_processes", "num_machines", "each machine needs a rank");
  if (config.integer("machine_rank") >= machines) {
    forbid("machine_rank", "num_machines", "machines are numbered from 0");
  }
  if (type == "MULTI_GPU" && config.is_true("use_cpu") &&
      config.find("use_cpu")->origin.level == Level::Flag) {
    forbid("use_cpu", "distributed_type", "choose CPUs or GPUs");
  }
  const Value* precision = config.find("mixed_precision");
  if (precision == nullptr || type != "DEEPSPEED" || precision->origin.level < Level::File ||
      (precision->text != "fp16" && precision->text != "bf16") || precision->origin.is_translated) {
    return;
  }
  const Value* enabled = config.find(fmt::format("deepspeed_json.{}.enabled", precision->text));
  if (enabled != nullptr && enabled->text == "false" && precision->origin.level != Level::Flag) {
    config.add_error(fmt::format("{} is false, but {} is {}. Set the first to \"auto\".",
                                 enabled->origin.place, precision->origin.place, precision->text));
  }
}

std::vector<std::string> find_notices(const Config& config) {
  std::vector<std::string> notices = config.notices();
  std::set<const Section*> unused;
  for (const Key& key : all_keys()) {
    const Value* value = config.find(key);
    if (value == nullptr || is_default(key, value->text)) continue;
    const auto add = [&](std::string_view reason) {
      notices.push_back(fmt::format("{} is ignored: {}", value->origin.place, reason));
    };
    if (!config.applies(key)) {
      const auto gate = split(key.section->gate, '=');
      if (!unused.insert(key.section).second) continue;
      add(fmt::format("its section applies only if {} is {}", gate[0], gate[1]));
    } else if (const auto other = superseded_by(config, key); !other.empty()) {
      add(fmt::format("{} decides", other));
    }
  }
  return notices;
}

}  // namespace

Resolved resolve(const Arguments& arguments, const Environment& environment) {
  Config config = arguments.config;
  config.read_variables(environment);
  read_files(config, arguments, environment);
  read_torchrun_settings(config, environment);
  drop_unused_hostfile(config);
  translate_keys(config);
  translate_deepspeed_scale(config);
  apply_tool_defaults(config);
  translate_device(config);
  keep_to_one_process(config);
  require_type_for_sections(config);
  check_contradictions(config);
  check_ranges(config);
  config.check();

  auto refusals = config.refusals();
  // accel's own keys are left to the ranks, since the program may still choose a strategy.
  for (const char* id : {"offload_params", "offload_optimizer"}) {
    if (!config.is_true(id) || !config.find(id)->origin.is_translated ||
        config.text("sharding_strategy") != "NO_SHARD") {
      continue;
    }
    refusals.push_back(fmt::format(
        "{} moves shards to host memory, but nothing is sharded. Choose a ZeRO stage above 0 or a "
        "sharding strategy, or delete the key.",
        config.find(id)->origin.place));
  }
  if (config.text("device") == "cuda" && !built_with_cuda()) {
    refusals.push_back(fmt::format(
        "{} asks for GPUs, but this accel was built without CUDA. Add --cpu to run on CPU ranks.",
        config.find("device")->origin.place));
  }
  return {.config = config, .notices = find_notices(config), .refusals = refusals};
}

}  // namespace accel::detail
