#pragma once

#include <map>

#include "base/environment.hpp"
#include "config/schema.hpp"

namespace accel::detail {

/// Where a value comes from. A later level beats an earlier one.
enum class Level : std::uint8_t {
  Variable,
  Implied,  ///< The default of a section that is in use, or what its `auto` stands for.
  File,
  FlagFile,  ///< A strategy or DeepSpeed file that a flag names.
  Flag,
};

struct Origin {
  Level level = Level::Flag;
  /// Such as "run.yaml:3: fsdp_config.fsdp_version" or "--cpu".
  std::string place;
  /// Whether `place` names another tool's key, from which this value was translated.
  bool is_translated = false;
};

struct Value {
  std::string text;
  Origin origin;
};

/// The values of the schema's keys. It collects errors, so that one run reports all of them.
class Config {
 public:
  /// Reads the text by the key's type. Two different values from one level are an error.
  void set(const Key& key, std::string_view text, const Origin& origin);
  void unset(const Key& key) { values_.erase(&key); }
  /// Adds a notice, unless the value is the key's default. The value is never stored or shown.
  void ignore(const IgnoredKey& key, std::string_view text, std::string_view place);
  void read_variable(const Key& key, const Environment& environment, const std::string& name);
  /// Reads the `ACCEL_` variables of the keys that reach the ranks.
  void read_variables(const Environment& environment);

  void add_error(std::string error) { errors_.push_back(std::move(error)); }
  /// Throws if there are errors.
  void check() const;
  void add_notice(std::string notice) { notices_.push_back(std::move(notice)); }
  [[nodiscard]] const std::vector<std::string>& notices() const { return notices_; }

  /// Null if the key is not set.
  [[nodiscard]] const Value* find(const Key& key) const;
  [[nodiscard]] const Value* find(std::string_view id) const { return find(key_named(id)); }
  /// The value, or else the default, which may be empty.
  [[nodiscard]] std::string text(std::string_view id) const;
  [[nodiscard]] bool is_true(std::string_view id) const { return text(id) == "true"; }
  /// 0 if the key has neither a value nor a default.
  [[nodiscard]] int64_t integer(std::string_view id) const;
  [[nodiscard]] double number(std::string_view id) const;
  /// The value's index among its key's choices.
  [[nodiscard]] int64_t choice(std::string_view id) const;

  /// Whether the key's section is in use.
  [[nodiscard]] bool applies(const Key& key) const;
  /// A line for each value that asks for something that accel lacks.
  [[nodiscard]] std::vector<std::string> refusals() const;
  /// The variables that carry these settings to the ranks.
  [[nodiscard]] Environment variables() const;

 private:
  std::map<const Key*, Value> values_;
  std::vector<std::string> errors_;
  std::vector<std::string> notices_;
};

/// A key's value as an enum, which must list its values in the order of the key's choices.
template <typename Enum>
Enum choice_of(const Config& config, std::string_view id) {
  return static_cast<Enum>(config.choice(id));
}

inline constexpr size_t most_problems_shown = 20;
/// Throws one error that lists the problems, if there are any.
void fail_on(const std::vector<std::string>& problems);

}  // namespace accel::detail
