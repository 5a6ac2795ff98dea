#include "config/reading/flags.hpp"

#include <algorithm>
#include <optional>
#include <utility>

#include "base/report.hpp"
#include "base/text.hpp"

namespace accel::detail {
namespace {

struct Flag {
  /// At most one of `key`, `path` and `mode` is set, and receives the value.
  const Key* key = nullptr;
  std::string Arguments::* path = nullptr;
  bool Arguments::* mode = nullptr;
  /// The value of a flag that stands for one, as `--use_fsdp` does.
  std::string_view constant{};
  std::optional<IgnoredKey> ignored{};
};

std::map<std::string, Flag> make_flags() {
  const Key* type = &key_named("distributed_type");
  std::map<std::string, Flag> flags{
      {"--config_file", {.path = &Arguments::config_file}},
      {"--strategy_file", {.path = &Arguments::strategy_file}},
      {"--no_default_config", {.mode = &Arguments::no_default_config}},
      {"--dry_run", {.mode = &Arguments::dry_run}},
      {"--help", {.mode = &Arguments::help}},
      {"--multi_gpu", {.key = type, .constant = "MULTI_GPU"}},
      {"--tpu", {.key = type, .constant = "XLA"}},
      {"--use_deepspeed", {.key = type, .constant = "DEEPSPEED"}},
      {"--use_fsdp", {.key = type, .constant = "FSDP"}},
      {"--use_megatron_lm", {.key = type, .constant = "MEGATRON_LM"}},
      {"--no_tpu_cluster", {.key = &key_named("tpu_use_cluster"), .constant = "false"}},
  };
  // Where a section repeats a top-level name, the flag is the top-level key's.
  for (const Key& key : all_keys()) {
    if (!key.section->has_flags) continue;
    for (const std::string& spelling : key.spellings()) {
      if (spelling.starts_with(key.section->prefix)) flags.insert({"--" + spelling, {.key = &key}});
    }
  }
  for (const std::string name : {"help", "module", "quiet", "redirects", "tee"}) {
    flags['-' + name.substr(0, 1)] = flags.at("--" + name);
  }
  return flags;
}

Flag find_flag(const std::string& typed) {
  static const auto flags = make_flags();
  std::string name = typed;
  if (name.starts_with("--")) std::replace(name.begin() + 2, name.end(), '-', '_');
  if (const auto found = flags.find(name); found != flags.end()) return found->second;
  const auto names = map_keys(flags);
  const bool may_be_ignored = !is_misspelling(name, names);
  for (const Section& section : all_sections()) {
    if (!may_be_ignored || !section.has_flags ||
        !name.starts_with(fmt::format("--{}", section.prefix)))
      continue;
    if (const auto ignored = find_ignored(section, name.substr(2), {})) return {.ignored = ignored};
  }
  fail("{} is not a known flag. Did you mean {}? The program's own flags go after its name.",
       printable(typed), nearest(name, names));
}

bool takes_value(const Flag& flag) {
  if (flag.ignored) return !flag.ignored->is_switch;
  if (flag.key == nullptr) return flag.path != nullptr;
  return flag.constant.empty() && flag.key->row->type != Type::Switch;
}

void apply(Arguments& arguments, const Flag& flag, const std::string& name,
           const std::optional<std::string>& value) {
  if (value && (flag.mode != nullptr || !flag.constant.empty())) fail("{} takes no value", name);
  if (flag.ignored) {
    arguments.config.ignore(*flag.ignored, value.value_or("true"), name);
  } else if (flag.mode != nullptr) {
    arguments.*flag.mode = true;
  } else if (flag.path != nullptr) {
    arguments.*flag.path = value.value_or("");
  } else if (!flag.constant.empty()) {
    arguments.config.set(*flag.key, flag.constant, {.place = name, .is_translated = true});
  } else {
    arguments.config.unset(*flag.key);
    arguments.config.set(*flag.key, value.value_or("true"), {.place = name});
  }
}

}  // namespace

Arguments parse_arguments(std::span<const std::string> words) {
  Arguments arguments;
  const auto take = [&] { return std::exchange(words, words.subspan(1)).front(); };
  while (!words.empty() && words[0].starts_with('-')) {
    const std::string word = take();
    if (word == "--") break;
    const size_t equals = word.find('=');
    const std::string name = word.substr(0, equals);
    const Flag flag = find_flag(name);
    std::optional<std::string> value;
    if (equals != std::string::npos) {
      value = word.substr(equals + 1);
    } else if (takes_value(flag) && !words.empty() && !words[0].starts_with("--")) {
      value = take();
    }
    // An empty value is most often a shell variable that was not set.
    if (takes_value(flag) && value.value_or("").empty()) fail("{} needs a value", name);
    apply(arguments, flag, name, value);
  }
  arguments.program.assign(words.begin(), words.end());
  return arguments;
}

}  // namespace accel::detail
