#include "config/reading/render.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <utility>

#include "base/text.hpp"
#include "config/values.hpp"

namespace accel::detail {
namespace {

// Other readers follow YAML 1.1, to which a bare NO is false and 1e-05 is text.
std::string as_yaml(const Key& key, const std::string& text) {
  using enum Type;
  const Type type = key.row->type;
  if (text.empty()) return "null";
  if (type == Text || type == FileName || type == List || type == Any || lower_case(text) == "no") {
    YAML::Emitter quoted;
    return (quoted << YAML::DoubleQuoted << text).c_str();
  }
  const size_t exponent = text.find('e');
  if ((type != Positive && type != Number) || exponent == std::string::npos) return text;
  return text.find('.') == std::string::npos ? std::string(text).insert(exponent, ".0") : text;
}

std::string in_code(const std::vector<std::string>& words) {
  return fmt::format("`{}`", fmt::join(words, "`, `"));
}

std::string describe_effect(const Row& row) {
  if (!row.lacks.empty() && row.refused.empty()) {
    return fmt::format("Refused: accel lacks {}", row.lacks);
  }
  std::string text(row.meaning);
  if (!row.target.empty()) text = fmt::format("Sets `{}`", key_named(row.target).spelling());
  std::vector<std::string> pairs;
  for (const std::string& pair : split(row.mapping, ' ')) {
    const auto sides = split(pair, ':');
    pairs.push_back(fmt::format("{} to {}", sides[0], sides[1].empty() ? "nothing" : sides[1]));
  }
  if (!pairs.empty()) text += fmt::format(" ({})", fmt::join(pairs, ", "));
  if (!row.automatic.empty()) text += fmt::format(". `auto` is {}", row.automatic);
  if (row.refused.empty()) return text;
  return fmt::format("{}. Refused: {}", text, in_code(split(row.refused, ' ')));
}

// Sections that share a table are told apart by their path below the table's root.
std::string table_name(const Section& section, std::string_view name, std::string_view remark) {
  const std::string path = join_path(section.path, fmt::format("{}{}", section.prefix, name));
  return fmt::format("`{}`{}", path.substr(path.find('.') + 1),
                     remark.empty() ? "" : fmt::format(" ({})", remark));
}

std::string table_line(const Section& section, const Row& row) {
  std::vector<std::string> names;
  for (const Key& key : all_keys()) {
    if (key.row == &row) names.push_back(table_name(section, key.name, key.fallback));
  }
  const auto aliases = split(row.aliases, ' ');
  return fmt::format("| {}{} | {} | {} |\n", fmt::join(names, ", "),
                     aliases.empty() ? "" : ", or " + in_code(aliases),
                     row.type == Type::Switch ? "switch" : describe_type(row),
                     describe_effect(row));
}

std::string ignored_line(const Section& section) {
  const IgnoreRule& rule = section.ignores;
  std::vector<std::string> names;
  for (const std::string& entry : split(rule.names, ' ')) {
    auto parts = split(entry, '=');
    parts.resize(2);
    names.push_back(table_name(section, parts[0], parts[1]));
  }
  for (const std::string& name : split(rule.switches, ' '))
    names.push_back(table_name(section, name, "switch"));
  return fmt::format("| {} | anything | Notice: {} |\n", fmt::join(names, ", "), rule.reason);
}

std::string heading(const Section& section) {
  std::string text = fmt::format("\n## {}\n\n", section.title);
  if (!section.path.empty() && section.path != deepspeed_json) {
    const auto gate = split(section.gate, '=');
    text += fmt::format("Under `{}`", section.path);
    if (!gate.empty()) text += fmt::format(", and used if `{}` is `{}`", gate[0], gate[1]);
    text += section.has_flags ? ".\n\n" : ". These keys have no flags.\n\n";
  }
  return text + "| Key (default) | Takes | Effect |\n|---|---|---|\n";
}

}  // namespace

std::string render_settings(const Config& config) {
  std::string yaml;
  std::vector<std::string> open;
  for (const Key& key : all_keys()) {
    const Value* value = config.find(key);
    if (value == nullptr && !(key.row->reaches_ranks && key.section->path.empty())) continue;
    // These have no place in a config file. Most show in the settings that they translate to.
    if (key.section->path.starts_with(deepspeed_json)) continue;
    const auto path = split(key.section->path, '.');
    for (size_t depth = std::ranges::mismatch(open, path).in2 - path.begin(); depth < path.size();
         ++depth) {
      yaml += fmt::format("{:{}}{}:\n", "", 2 * depth, path[depth]);
    }
    open = path;
    const auto entry = fmt::format("{:{}}{}: {}", "", 2 * path.size(), key.spelling(),
                                   as_yaml(key, config.text(key.id)));
    yaml += fmt::format("{:<40} # {}\n", entry, value != nullptr ? value->origin.place : "default");
  }
  return yaml;
}

std::string render_reference() {
  std::string page = R"(# Config keys

    accel launch --gradient_accumulation_steps 4 ./train  # As a flag.
    ACCEL_GRADIENT_ACCUMULATION_STEPS=4 ./train           # As a variable.
    accel config show --config_file run.yaml              # What a file's keys come to.

`accel config keys` prints this page. [Launching](launching.md) says how files and flags combine.

Each key takes effect, gets a *notice*, or is *refused*. A key with a notice is ignored, and its value
is neither checked nor shown. In its own tool it changes speed, memory, reports or rounding, but not
what is trained. A refusal stops the launch. Neither applies to a key at the default shown here. A `*`
stands for any text, but a misspelling of a key that takes effect or is refused is always an error.

A key is also a flag, such as `--num_processes 4`, and a switch is a flag without a value. The training
keys are also variables, such as `ACCEL_TIMEOUT`, and so are torchrun's, such as `PET_NNODES`. In
DeepSpeed's keys, `auto` leaves the value to the flags and the program, unless the key's row says
more. [Coming from Accelerate](from-accelerate.md#deepspeed-files) says how a DeepSpeed file and the
program must agree. A Paddle category whose `enable` takes effect is used only if that is true.
)";
  std::string_view title;
  for (const Section& section : all_sections()) {
    if (std::exchange(title, section.title) != section.title) page += heading(section);
    for (const Row& row : section.rows) page += table_line(section, row);
    if (!section.ignores.names.empty()) page += ignored_line(section);
  }
  return page;
}

}  // namespace accel::detail
