#include "config/schema.hpp"

#include <fnmatch.h>

#include <algorithm>

#include "base/report.hpp"
#include "base/text.hpp"

namespace accel::detail {

std::string join_path(std::string_view path, std::string_view name) {
  return path.empty() ? std::string(name) : fmt::format("{}.{}", path, name);
}

std::string Key::spelling() const { return std::string(section->prefix) + name; }
std::string Key::label() const { return join_path(section->path, spelling()); }

std::string Key::variable() const {
  std::string text = "ACCEL_" + upper_case(id);
  std::ranges::replace(text, '.', '_');
  return text;
}

std::vector<std::string> Key::spellings() const {
  std::vector<std::string> all{spelling(), name};
  for (const std::string& alias : split(row->aliases, ' ')) {
    all.insert(all.end(), {std::string(section->prefix) + alias, alias});
  }
  return all;
}

const std::vector<Section>& all_sections() {
  static const auto sections = [] {
    std::vector<Section> all;
    for (const auto& part :
         {top_level_sections(), accelerate_sections(), deepspeed_sections(), paddle_sections()}) {
      all.insert(all.end(), part.begin(), part.end());
    }
    return all;
  }();
  return sections;
}

const std::vector<Key>& all_keys() {
  static const auto keys = [] {
    std::vector<Key> all;
    for (const Section& section : all_sections()) {
      for (const Row& row : section.rows) {
        for (const std::string& entry : split(row.names, ' ')) {
          const auto parts = split(entry, '=');
          all.push_back({.id = join_path(section.path, parts[0]),
                         .name = parts[0],
                         .fallback = parts.size() > 1 ? parts[1] : "",
                         .row = &row,
                         .section = &section});
        }
      }
    }
    return all;
  }();
  return keys;
}

const Key& key_named(std::string_view id) {
  const auto found = std::ranges::find(all_keys(), id, &Key::id);
  if (found == all_keys().end()) fail("the schema has no key {}", id);
  return *found;
}

std::optional<IgnoredKey> find_ignored(const Section& section, const std::string& name,
                                       std::span<const std::string> known) {
  if (is_misspelling(name, known)) return std::nullopt;
  const std::string bare =
      name.substr(name.starts_with(section.prefix) ? section.prefix.size() : 0);
  const IgnoreRule& rule = section.ignores;
  if (std::ranges::count(split(rule.switches, ' '), bare) > 0) {
    return IgnoredKey{.reason = rule.reason, .fallback = "false", .is_switch = true};
  }
  for (const std::string& entry : split(rule.names, ' ')) {
    const auto parts = split(entry, '=');
    if (fnmatch(parts[0].c_str(), bare.c_str(), 0) != 0) continue;
    return IgnoredKey{.reason = rule.reason, .fallback = parts.size() > 1 ? parts[1] : ""};
  }
  return std::nullopt;
}

}  // namespace accel::detail
