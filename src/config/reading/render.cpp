#include "config/reading/render.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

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
  if (type == Choice) return lower_case(text) == "no" ? quoted_string(text) : text;
  if (type == Text || type == FileName || type == Secret || type == List || type == Any) {
    return quoted_string(text);
  }
  const size_t exponent = text.find('e');
  if ((type != Positive && type != Number) || exponent == std::string::npos) return text;
  return text.find('.') == std::string::npos ? std::string(text).insert(exponent, ".0") : text;
}

std::string in_code(const std::vector<std::string>& words) {
  return fmt::format("`{}`", fmt::join(words, "`, `"));
}

std::string fate_of(const Row& row) {
  if (!row.notice.empty()) return fmt::format("Notice: {}", row.notice);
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

std::string table_line(const Section& section, const Row& row) {
  const std::string within = section.path.find('.') == std::string_view::npos
                                 ? ""
                                 : std::string(section.path.substr(section.path.find('.') + 1));
  std::vector<std::string> names;
  for (const Key& key : all_keys()) {
    if (key.row != &row) continue;
    names.push_back(fmt::format("`{}`", join_path(within, key.spelling())));
    if (!key.fallback.empty()) names.back() += fmt::format(" ({})", key.fallback);
  }
  const auto aliases = split(row.aliases, ' ');
  return fmt::format("| {}{} | {} | {} |\n", fmt::join(names, ", "),
                     aliases.empty() ? "" : ", or " + in_code(aliases),
                     row.type == Type::Switch ? "switch" : describe_type(row), fate_of(row));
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

std::string quoted_string(const std::string& text) {
  std::string result = "\"";
  for (const char letter : text) {
    const auto byte = static_cast<unsigned char>(letter);
    if (letter == '"' || letter == '\\') result += '\\';
    result += byte < ' ' || byte == 0x7f ? fmt::format("\\u{:04x}", byte) : std::string(1, letter);
  }
  return result + '"';
}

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

`accel config keys` prints this page. [Launching](launching.md) says how files and flags combine.

Each key takes effect, gets a *notice*, or is *refused*. A key with a notice is ignored. In its own
tool it changes speed, memory, reports or rounding, but not what is trained. A refusal stops the
launch. Neither applies to a key at its default.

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
  }
  return page;
}

}  // namespace accel::detail
