// Every key that accel knows. Files, flags, the ranks' variables and the reference page all come
// from these tables.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace accel::detail {

enum class Type : std::uint8_t {
  Switch,  ///< A boolean whose flag takes no value.
  Boolean,
  Count,     ///< A whole number from 1.
  Span,      ///< A count, which may also be written as torchrun's `N:N`.
  Whole,     ///< A whole number from 0.
  Positive,  ///< A real number above 0.
  Number,    ///< A real number from 0.
  Choice,
  Text,
  FileName,  ///< Tried in the working directory, then beside the file that names it.
  List,      ///< Single values, as a sequence or with commas.
  Any,       ///< A block that is not looked into.
  Feature,   ///< A block of DeepSpeed's, which is true if anything in it is enabled.
};

/// One or more keys with the same type and effect. Lists in the fields are separated by spaces.
struct Row {
  Type type = Type::Text;
  /// Each is `name` or `name=default`.
  std::string_view names{};
  /// What the keys do, for the reference page.
  std::string_view meaning{};
  /// For another tool's keys: accel's key that they set, and `from:to` for values that are
  /// translated. An empty `to` sets nothing.
  std::string_view target{};
  std::string_view mapping{};
  /// What accel lacks, and the values that ask for it. With no values, all but the default do.
  std::string_view lacks{};
  std::string_view refused{};
  /// Each is `value` or `value=synonym=synonym`. Types other than `Choice` take them as well.
  std::string_view choices{};
  std::string_view aliases{};
  /// Values that mean "not set".
  std::string_view blank{};
  /// What `auto` stands for, unless another file or a flag gives a value.
  std::string_view automatic{};
  /// Whether the launcher passes the value to the ranks, in the variable `Key::variable()`.
  bool reaches_ranks = false;

  [[nodiscard]] Row among(std::string_view values) const { return with(&Row::choices, values); }
  [[nodiscard]] Row also(std::string_view others) const { return with(&Row::aliases, others); }
  [[nodiscard]] Row unset_by(std::string_view values) const { return with(&Row::blank, values); }
  [[nodiscard]] Row auto_is(std::string_view value) const { return with(&Row::automatic, value); }
  [[nodiscard]] Row for_ranks() const { return with(&Row::reaches_ranks, true); }
  [[nodiscard]] Row refusing(std::string_view values, std::string_view feature) const {
    return with(&Row::refused, values).with(&Row::lacks, feature);
  }

 private:
  template <typename Field>
  [[nodiscard]] Row with(Field Row::* field, Field value) const {
    Row row = *this;
    row.*field = value;
    return row;
  }
};

inline Row effect(Type type, std::string_view names, std::string_view meaning) {
  return {.type = type, .names = names, .meaning = meaning};
}
inline Row sets(Type type, std::string_view names, std::string_view target,
                std::string_view mapping = {}) {
  return {.type = type, .names = names, .target = target, .mapping = mapping};
}
inline Row refusal(Type type, std::string_view names, std::string_view lacks) {
  return {.type = type, .names = names, .lacks = lacks};
}

/// Which other keys a section accepts, with a notice. They cannot change what is trained, so their
/// values are neither checked nor stored.
struct IgnoreRule {
  /// Shell patterns, each as `pattern` or `pattern=default`. A key at its default gets no notice.
  std::string_view names{};
  std::string_view reason{};
  /// More names, whose flags take no value and whose default is false.
  std::string_view switches{};
};

struct Section {
  std::string_view title;
  /// The maps that hold its keys, joined by dots. Empty at the top level.
  std::string path{};
  /// The start of its keys' names, such as `fsdp_`. Flags need it, and files may leave it out.
  std::string_view prefix{};
  /// `key=value`. Unless that holds, the section is checked but not used.
  std::string gate{};
  bool has_flags = true;
  std::vector<Row> rows{};
  IgnoreRule ignores{};
};

/// The path of the sections that are found only in a DeepSpeed JSON file.
inline constexpr std::string_view deepspeed_json = "deepspeed_json";

struct Key {
  /// The section's path and the name, joined by a dot.
  std::string id;
  std::string name;
  /// The default. Empty if the key has none.
  std::string fallback;
  const Row* row = nullptr;
  const Section* section = nullptr;

  /// The name with its section's prefix.
  [[nodiscard]] std::string spelling() const;
  /// The name and its aliases, each with and without the prefix.
  [[nodiscard]] std::vector<std::string> spellings() const;
  /// The path and the spelling, for messages.
  [[nodiscard]] std::string label() const;
  /// Such as `ACCEL_TIMEOUT`.
  [[nodiscard]] std::string variable() const;
};

const std::vector<Section>& all_sections();
const std::vector<Key>& all_keys();
/// Throws if no key has this id.
const Key& key_named(std::string_view id);

struct IgnoredKey {
  std::string_view reason;
  std::string fallback{};
  bool is_switch = false;
};

/// Applies the section's `IgnoreRule` to a name. A misspelling of a `known` name never matches.
std::optional<IgnoredKey> find_ignored(const Section& section, const std::string& name,
                                       std::span<const std::string> known);

std::string join_path(std::string_view path, std::string_view name);

/// Accelerate has this key in `dynamo_config`, and in older files at the top level.
Row dynamo_backend(std::string_view name);

// The tables.
std::vector<Section> top_level_sections();
std::vector<Section> accelerate_sections();
std::vector<Section> deepspeed_sections();
std::vector<Section> paddle_sections();

}  // namespace accel::detail
