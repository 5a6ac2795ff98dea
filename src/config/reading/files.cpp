#include "config/reading/files.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "base/text.hpp"
#include "base/variables.hpp"
#include "config/reading/document.hpp"
#include "config/values.hpp"

namespace accel::detail {
namespace {

using Kind = DocumentNode::Kind;

// What each name in the map at `path` stands for: a key, or with null a nested section.
std::map<std::string, const Key*> names_in(std::string_view path) {
  std::map<std::string, const Key*> names;
  for (const Section& section : all_sections()) {
    const std::string name = section.path.substr(section.path.rfind('.') + 1);
    if (!name.empty() && name != deepspeed_json && join_path(path, name) == section.path)
      names[name] = nullptr;
  }
  for (const Key& key : all_keys()) {
    if (key.section->path != path) continue;
    for (const std::string& spelling : key.spellings()) names[spelling] = &key;
  }
  return names;
}

std::string one_line(const DocumentNode& node) {
  if (node.children.empty()) return node.text;
  std::vector<std::string> parts;
  parts.reserve(node.children.size());
  for (const DocumentNode& child : node.children) {
    parts.push_back(node.kind == Kind::Map ? child.key + ": " + one_line(child) : one_line(child));
  }
  const auto joined = fmt::to_string(fmt::join(parts, ", "));
  return node.kind == Kind::Map ? '{' + joined + '}' : '[' + joined + ']';
}

// DeepSpeed's features are off until their block enables them, or sets a parallel size above 1.
bool is_enabled(const DocumentNode& block) {
  const auto own = std::ranges::find(block.children, "enabled", &DocumentNode::key);
  if (own != block.children.end()) return parse_boolean(own->text).value_or(false);
  return std::ranges::any_of(block.children, [](const DocumentNode& child) {
    const bool is_degree = child.key == "autotp_size" || child.key == "autoep_size";
    return is_degree ? parse_integer(child.text).value_or(0) > 1 : is_enabled(child);
  });
}

std::optional<IgnoredKey> find_ignored_in(std::string_view path, const std::string& name,
                                          std::span<const std::string> known) {
  // A comment such as /* this */ is read as a part of the next key, quotes and all.
  if (name.find('"') != std::string::npos) return std::nullopt;
  // JSON has no comments, so people write them as keys.
  const bool is_comment = name.find_first_of("_#/") == 0 || lower_case(name).starts_with("comment");
  if (is_comment && path.starts_with(deepspeed_json)) return IgnoredKey{"it is a comment"};
  for (const Section& section : all_sections()) {
    if (section.path != path) continue;
    if (auto ignored = find_ignored(section, name, known)) return ignored;
  }
  return std::nullopt;
}

std::string advise_on(const std::string& word, std::span<const std::string> known) {
  if (word.starts_with("//") || word.starts_with("/*")) return "JSON has no comments.";
  std::string text = known.empty() ? "" : fmt::format("Did you mean {}?", nearest(word, known));
  const auto elsewhere = std::ranges::find(all_keys(), word, &Key::spelling);
  if (elsewhere == all_keys().end()) return text;
  const std::string_view home = elsewhere->section->path;
  if (home.starts_with(deepspeed_json)) return text + " It belongs in a DeepSpeed JSON file.";
  return home.empty() ? "It belongs at the top level." : fmt::format("It belongs under {}.", home);
}

bool fits(const DocumentNode& node, Type type) {
  if (node.children.empty() || type == Type::Any || type == Type::Feature) return true;
  return type == Type::List && node.kind == Kind::List &&
         std::ranges::all_of(node.children,
                             [](const DocumentNode& item) { return item.children.empty(); });
}

struct Reader {
  Config* config;
  std::filesystem::path file;
  Level level;

  // `written` is the path as the file has it, which leaves out the file's root.
  void read_map(const DocumentNode& map, const std::string& path,
                const std::string& written) const {
    const auto names = names_in(path);
    const auto known = map_keys(names);
    size_t unknown = 0;
    for (const DocumentNode& entry : map.children) {
      const std::string label = join_path(written, entry.key);
      const std::string place =
          fmt::format("{}:{}: {}", printable(file.string()), entry.line, printable(label));
      const auto found = names.find(entry.key);
      if (found == names.end()) {
        if (const auto ignored = find_ignored_in(path, entry.key, known)) {
          config->ignore(*ignored, one_line(entry), place);
        } else {
          config->add_error(
              fmt::format("{} is not a known key. {}", place, advise_on(entry.key, known)));
          if (++unknown > most_problems_shown) return;  // Each piece of advice is a search.
        }
      } else if (found->second != nullptr) {
        read_entry(entry, *found->second, {.level = level, .place = place});
      } else if (entry.kind == Kind::Map) {
        read_map(entry, join_path(path, entry.key), label);
      } else if (!one_line(entry).empty()) {
        config->add_error(fmt::format("{} is '{}', but must hold indented `key: value` lines",
                                      place, printable(one_line(entry))));
      }
    }
  }

  void read_entry(const DocumentNode& entry, const Key& key, const Origin& origin) const {
    std::string text = one_line(entry);
    if (!fits(entry, key.row->type)) {
      return config->add_error(fmt::format("{} is '{}', but must be {}", origin.place,
                                           printable(text), describe_type(*key.row)));
    }
    if (key.row->type == Type::Feature && entry.kind == Kind::Map) {
      text = fmt::to_string(is_enabled(entry));
    }
    if (key.row->type == Type::FileName) {
      const std::filesystem::path path = read_value(key, text).text;
      const auto beside = file.parent_path() / path;
      std::error_code ignored;
      if (!path.empty() && !exists(path, ignored) && exists(beside, ignored)) text = beside;
    }
    config->set(key, text, origin);
  }
};

}  // namespace

void read_file_into(Config& config, const std::filesystem::path& path, std::string_view root,
                    Level level) {
  const DocumentNode document = read_document(path);
  // A strategy file may repeat its section's name at the top.
  const bool names_root = document.children.size() == 1 && document.children[0].key == root;
  Reader{.config = &config, .file = path, .level = level}.read_map(
      document, names_root ? "" : std::string(root), "");
}

std::filesystem::path default_config_path(const Environment& environment) {
  std::string folder = variable_or_empty(environment, "HF_HOME");
  if (folder.empty()) {
    const std::string cache = variable_or_empty(environment, "XDG_CACHE_HOME");
    folder = (cache.empty() ? "~/.cache" : cache) + "/huggingface";
  }
  if (folder == "~" || folder.starts_with("~/")) {
    if (variable_or_empty(environment, "HOME").empty()) return {};
    folder.replace(0, 1, variable_or_empty(environment, "HOME"));
  }
  return std::filesystem::path(folder) / "accelerate/default_config.yaml";
}

}  // namespace accel::detail
