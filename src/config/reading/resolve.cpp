#include "config/reading/resolve.hpp"

#include <cmath>
#include <set>

#include "base/build.hpp"
#include "base/report.hpp"
#include "base/text.hpp"
#include "config/reading/files.hpp"
#include "config/settings.hpp"
#include "config/values.hpp"

namespace accel::detail {
namespace {

constexpr std::string_view json_file = "deepspeed_config.deepspeed_config_file";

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
  if (json == nullptr || !config.applies(key_named(json_file))) return;
  if (std::error_code ignored; !std::filesystem::exists(json->text, ignored)) {
    return config.add_error(fmt::format("{} names {}, which does not exist", json->origin.place,
                                        printable(json->text)));
  }
  read_file_into(config, json->text, deepspeed_json, std::min(json->origin.level, Level::FlagFile));
}

// The key that Accelerate goes by in place of this one, or nothing.
std::string_view superseded_by(const Config& config, const Key& key) {
  const auto is_set = [&](std::string_view id) { return config.find(id) != nullptr; };
  const bool version_2 = config.text("fsdp_config.version") == "2";
  if (key.id == "fp16" && is_set("mixed_precision") &&
      config.find("mixed_precision")->origin.level >= Level::File) {
    return "mixed_precision";
  }
  if (key.id == "fsdp_config.sharding_strategy" && version_2) return "fsdp_reshard_after_forward";
  if (key.id == "fsdp_config.reshard_after_forward" && !version_2 &&
      is_set("fsdp_config.sharding_strategy") && parse_boolean(config.text(key.id)).has_value()) {
    return "fsdp_sharding_strategy";
  }
  // A JSON file has its own default stage.
  if (key.id == "deepspeed_config.zero_stage" && !is_set(key.id) && is_set(json_file)) {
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

// One of DeepSpeed's keys says both what the scale is and whether it changes.
void translate_deepspeed_scale(Config& config) {
  const Key& fixed = key_named("deepspeed_json.fp16.loss_scale");
  const Key& power = key_named("deepspeed_json.fp16.initial_scale_power");
  if (!config.applies(fixed)) return;
  const bool is_fixed = config.number(fixed.id) > 0;
  const Value* value = config.find(is_fixed ? fixed : power);
  if (value == nullptr) return;
  Origin origin = value->origin;
  origin.is_translated = true;
  config.set(key_named("scaler_init_scale"),
             is_fixed ? value->text : fmt::to_string(std::exp2(config.number(power.id))), origin);
  if (is_fixed) config.set(key_named("scaler_dynamic"), "false", origin);
}

// Before `reconcile`, whose MULTI_CPU only stands for several ranks.
void translate_device(Config& config) {
  const std::string type = config.text("distributed_type");
  const bool use_cpu = config.is_true("use_cpu");
  if (!use_cpu && type != "MULTI_CPU" && type != "MULTI_GPU") return;
  Origin origin = config.find(use_cpu ? "use_cpu" : "distributed_type")->origin;
  origin.is_translated = true;
  config.set(key_named("device"), use_cpu || type == "MULTI_CPU" ? "cpu" : "cuda", origin);
}

void reconcile(Config& config) {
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
  if (type == "NO" && ranks > 1) {
    forbid("num_processes", "distributed_type",
           "NO means one process. Use MULTI_CPU or MULTI_GPU.");
    const Origin asked = config.find("num_processes")->origin;
    if (asked.level > config.find("distributed_type")->origin.level) {
      config.set(key_named("distributed_type"), "MULTI_CPU", asked);
    }
  }
  if (ranks < machines) forbid("num_processes", "num_machines", "each machine needs a rank");
  if (config.integer("machine_rank") >= machines) {
    forbid("machine_rank", "num_machines", "machines are numbered from 0");
  }
  if (type == "MULTI_GPU" && config.is_true("use_cpu") &&
      config.find("use_cpu")->origin.level == Level::Flag) {
    forbid("use_cpu", "distributed_type", "choose CPUs or GPUs");
  }
}

std::vector<std::string> find_notices(const Config& config) {
  std::vector<std::string> notices;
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
    } else if (!key.row->notice.empty()) {
      add(key.row->notice);
    }
  }
  return notices;
}

}  // namespace

Resolved resolve(const Arguments& arguments, const Environment& environment) {
  Config config = arguments.config;
  config.read_variables(environment);
  read_files(config, arguments, environment);
  translate_keys(config);
  translate_deepspeed_scale(config);
  translate_device(config);
  reconcile(config);
  check_ranges(config);
  config.check();

  auto refusals = config.refusals();
  if (config.text("device") == "cuda" && !built_with_cuda()) {
    refusals.push_back(fmt::format(
        "{} asks for GPUs, but this accel was built without CUDA. Add --cpu to run on CPU ranks.",
        config.find("device")->origin.place));
  }
  return {.config = config, .notices = find_notices(config), .refusals = refusals};
}

}  // namespace accel::detail
