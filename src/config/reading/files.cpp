#include "config/reading/files.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "base/text.hpp"
#include "config/reading/document.hpp"
#include "config/values.hpp"

namespace accel::detail {
namespace {

using Kind = Node::Kind;

// What each name in the map at `path` stands for: a key, or with null a nested section.
std::map<std::string, const Key*> names_in(std::string_view path) {
  std::map<std::string, const Key*> names;
  for (const Key& key : all_keys()) {
    const std::string_view home = key.section->path;
    const size_t dot = home.rfind('.');
    const std::string_view parent = dot == std::string_view::npos ? "" : home.substr(0, dot);
    if (home == path) {
      for (const std::string& spelling : key.spellings()) names[spelling] = &key;
    } else if (home != deepspeed_json && parent == path) {
      names.emplace(home.substr(dot + 1), nullptr);
    }
  }
  return names;
}

std::string one_line(const Node& node) {
  if (node.children.empty()) return node.text;
  std::vector<std::string> parts;
  parts.reserve(node.children.size());
  for (const Node& child : node.children) {
    parts.push_back(node.kind == Kind::Map ? child.key + ": " + one_line(child) : one_line(child));
  }
  const auto joined = fmt::to_string(fmt::join(parts, ", "));
  return node.kind == Kind::Map ? '{' + joined + '}' : '[' + joined + ']';
}

// DeepSpeed's features are off until their block enables them, or divides the model.
bool is_enabled(const Node& block) {
  const auto own = std::ranges::find(block.children, "enabled", &Node::key);
  if (own != block.children.end()) return parse_boolean(own->text).value_or(false);
  return std::ranges::any_of(block.children, [](const Node& child) {
    const bool is_degree = child.key == "autotp_size" || child.key == "autoep_size";
    return is_degree ? parse_integer(child.text).value_or(0) > 1 : is_enabled(child);
  });
}

// Whether the words differ only in a run of one character, or of two if they are long.
bool is_slip_for(std::string_view word, std::string_view name) {
  const int most = name.size() > 4 ? 2 : 1;
  const auto front = std::ranges::mismatch(word, name).in1 - word.begin();
  word.remove_prefix(front);
  name.remove_prefix(front);
  while (!word.empty() && name.ends_with(word.back())) {
    word.remove_suffix(1);
    name.remove_suffix(1);
  }
  return std::ssize(word) <= most && std::ssize(name) <= most;
}

// JSON has no comments, so people write them as keys. DeepSpeed skips any unknown key at the top,
// but a slip in a key that changes the training is better refused.
bool may_be_skipped(const std::string& name, std::string_view path) {
  // A real comment before a key is read as a part of that key, quotes and all.
  if (!path.starts_with(deepspeed_json) || name.find('"') != std::string::npos) return false;
  if (name.find_first_of("_#/") == 0 || lower_case(name).starts_with("comment")) return true;
  if (path != deepspeed_json) return false;
  constexpr std::array decisive{"gradient_accumulation_steps",
                                "gradient_clipping",
                                "train_batch_size",
                                "train_micro_batch_size_per_gpu",
                                "zero_optimization",
                                "optimizer",
                                "scheduler",
                                "fp16",
                                "bf16"};
  return std::ranges::none_of(
      decisive, [&](std::string_view known) { return is_slip_for(lower_case(name), known); });
}

bool fits(const Node& node, Type type) {
  if (node.children.empty() || type == Type::Any || type == Type::Feature) return true;
  return type == Type::List && node.kind == Kind::List &&
         std::ranges::all_of(node.children, [](const Node& item) { return item.children.empty(); });
}

struct Reader {
  Config* config;
  std::filesystem::path file;
  Level level;

  [[nodiscard]] std::string place_of(const Node& node, std::string_view label) const {
    return fmt::format("{}:{}: {}", printable(file.string()), node.line, printable(label));
  }

  // `written` is the path as the file has it, which leaves out the file's root.
  void read_map(const Node& map, const std::string& path, const std::string& written) const {
    const auto names = names_in(path);
    int unknown = 0;
    int skipped = 0;
    for (const Node& entry : map.children) {
      const std::string label = join_path(written, entry.key);
      const auto found = names.find(entry.key);
      constexpr int most_advice = 20;  // Each is a search, and no more are shown.
      if (found == names.end() && may_be_skipped(entry.key, path)) {
        if (++skipped > most_advice) continue;
        config->add_notice(place_of(entry, label) + " is ignored: DeepSpeed has no such key here");
      } else if (found == names.end()) {
        config->add_error(fmt::format("{} is not a known key. {}", place_of(entry, label),
                                      ++unknown > most_advice ? "" : advice(entry.key, names)));
      } else if (found->second != nullptr) {
        read_entry(entry, *found->second, label);
      } else if (entry.kind == Kind::Map) {
        read_map(entry, join_path(path, entry.key), label);
      } else if (!one_line(entry).empty()) {
        config->add_error(fmt::format("{} is '{}', but must hold indented `key: value` lines",
                                      place_of(entry, label), printable(one_line(entry))));
      }
    }
  }

  static std::string advice(const std::string& word,
                            const std::map<std::string, const Key*>& names) {
    if (word.starts_with("//") || word.starts_with("/*")) return "JSON has no comments.";
    std::vector<std::string> candidates;
    candidates.reserve(names.size());
    for (const auto& [name, key] : names) candidates.push_back(name);
    std::string text = fmt::format("Did you mean {}?", nearest(word, candidates));
    const auto elsewhere = std::ranges::find(all_keys(), word, &Key::spelling);
    if (elsewhere == all_keys().end()) return text;
    const std::string_view home = elsewhere->section->path;
    if (home.starts_with(deepspeed_json)) return text + " It belongs in a DeepSpeed JSON file.";
    return home.empty() ? "It belongs at the top level."
                        : fmt::format("It belongs under {}.", home);
  }

  void read_entry(const Node& entry, const Key& key, const std::string& label) const {
    const Origin origin{.level = level, .place = place_of(entry, label)};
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
  const Node document = read_document(path);
  // A strategy file may repeat its section's name at the top.
  const bool names_root = document.children.size() == 1 && document.children[0].key == root;
  Reader{.config = &config, .file = path, .level = level}.read_map(
      document, names_root ? "" : std::string(root), "");
}

std::filesystem::path default_config_path(const Environment& environment) {
  const auto variable = [&](const char* name) {
    const auto found = environment.find(name);
    return found == environment.end() ? std::string() : found->second;
  };
  std::string folder = variable("HF_HOME");
  if (folder.empty()) {
    const std::string cache = variable("XDG_CACHE_HOME");
    folder = (cache.empty() ? "~/.cache" : cache) + "/huggingface";
  }
  if (folder == "~" || folder.starts_with("~/")) {
    if (variable("HOME").empty()) return {};
    folder.replace(0, 1, variable("HOME"));
  }
  return std::filesystem::path(folder) / "accelerate/default_config.yaml";
}

}  // namespace accel::detail
