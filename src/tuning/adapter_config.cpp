#include "tuning/adapter_config.hpp"

#include <set>

#include "base/text.hpp"
#include "formats/json.hpp"

namespace accel::detail {
namespace {

// The first pattern that matches a layer counts, so their order matters.
using Ordered = nlohmann::ordered_json;

template <typename Value>
void read_option(const Ordered& json, Value& value) {
  if (std::is_same_v<Value, int64_t> && !json.is_number_integer())
    throw Malformed("a rank is {}, which is no whole number", printable(json.dump()));
  json.get_to(value);
}

template <typename Value>
void read_option(const Ordered& json, std::vector<std::pair<std::string, Value>>& patterns) {
  for (const auto& [pattern, value] : json.get_ref<const Ordered::object_t&>())
    read_option(value, patterns.emplace_back(pattern, Value()).second);
}

template <typename Value>
Ordered json_of(const Value& value) {
  if constexpr (requires { value.front().second; }) {
    return Ordered::object_t(value.begin(), value.end());
  } else if constexpr (requires { value.empty(); }) {
    return value.empty() ? Ordered() : Ordered(value);
  } else {
    return value;
  }
}

void for_each_option(auto& config, const auto& visit) {
  visit("base_model_name_or_path", config.base_model_name_or_path);
  visit("task_type", config.task_type);
  visit("r", config.r);
  visit("lora_alpha", config.lora_alpha);
  visit("lora_dropout", config.lora_dropout);
  visit("use_rslora", config.use_rslora);
  visit("modules_to_save", config.modules_to_save);
  visit("rank_pattern", config.rank_pattern);
  visit("alpha_pattern", config.alpha_pattern);
  visit("target_modules", config.target_modules);
}

// Whether an option that `LoraConfig` lacks leaves the model's result as it is.
bool is_harmless(const std::string& key, const Ordered& value) {
  // The last three tune other options, or follow from the layer's class.
  static const std::set<std::string_view> descriptive{
      "auto_mapping",   "peft_version",  "revision",          "inference_mode",
      "runtime_config", "megatron_core", "qalora_group_size", "fan_in_fan_out"};
  if (key == "peft_type") return value == "LORA";
  if (key == "bias") return value == "none";
  // The other methods change the base model's weights too.
  if (key == "init_lora_weights")
    return value.is_boolean() || value == "gaussian" || value == "eva" || value == "orthogonal";
  return descriptive.contains(key) || value == false || value.empty();
}

}  // namespace

LoraConfig read_adapter_config(const Path& path) {
  const InputFile file(path);
  return reading(path, [&] {
    const std::string text = read_json_text(file, 0, file.size());
    parse_json(text);  // It has the limits and the messages.
    LoraConfig config;
    for (const Ordered json = Ordered::parse(text); const auto& [key, value] : json.items()) {
      bool is_known = key == "target_modules" && value.is_string();
      if (is_known && value == "all-linear") config.target_modules = {"all-linear"};
      if (is_known && value != "all-linear") config.target_pattern = value;
      for_each_option(config, [&](std::string_view name, auto& field) {
        if (name != key || std::exchange(is_known, true) || value.is_null()) return;
        try {
          read_option(value, field);
        } catch (const Ordered::exception&) {
          throw Malformed("its {} cannot be {}", key, printable(value.dump()));
        }
      });
      if (!is_known && !is_harmless(key, value)) {
        fail("{} sets {} to {}, which accel's LoRA lacks", shown(path), printable(key),
             printable(value.dump()));
      }
    }
    return config;
  });
}

std::string render_adapter_config(const LoraConfig& config) {
  Ordered json{{"peft_type", "LORA"}, {"inference_mode", true}};
  for_each_option(config,
                  [&](const char* name, const auto& field) { json[name] = json_of(field); });
  if (!config.target_pattern.empty()) json["target_modules"] = config.target_pattern;
  return json.dump(2) + '\n';
}

}  // namespace accel::detail
