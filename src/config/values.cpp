#include "config/values.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <limits>
#include <map>

#include "base/text.hpp"

namespace accel::detail {
namespace {

using enum Type;
using Maybe = std::optional<std::string>;

Maybe read_choice(const Row& row, std::string_view text) {
  const auto number = parse_integer(text);
  const std::string word = number ? std::to_string(*number) : lower_case(text);
  for (const std::string& choice : split(row.choices, ' ')) {
    const auto spellings = split(choice, '=');
    if (std::ranges::count(spellings, word, lower_case) > 0) return spellings[0];
  }
  return std::nullopt;
}

Maybe read_integer(std::string_view text, int64_t least,
                   int64_t most = std::numeric_limits<int64_t>::max()) {
  const auto number = parse_integer(text);
  if (!number || *number < least || *number > most) return std::nullopt;
  return std::to_string(*number);
}

Maybe read_number(std::string_view text, Type type) {
  const auto number = parse_number(text);
  if (!number || *number < 0 || (type == Positive && *number == 0)) return std::nullopt;
  return fmt::to_string(*number + 0.0);  // Turns -0 into 0.
}

// Python writes a tuple as "(a, b)".
std::string read_list(std::string_view text) {
  if ((text.starts_with('(') && text.ends_with(')')) ||
      (text.starts_with('[') && text.ends_with(']'))) {
    text = text.substr(1, text.size() - 2);
  }
  auto items = split(text, ',');
  std::erase(items, "");
  return fmt::to_string(fmt::join(items, ","));
}

Maybe read_by_type(const Row& row, std::string_view text) {
  if (auto choice = read_choice(row, text)) return choice;
  switch (row.type) {
    case Switch:
    case Boolean:
    case Feature:
      if (const auto truth = parse_boolean(text)) return fmt::to_string(*truth);
      return std::nullopt;
    case Count:
      return read_integer(text, 1, std::numeric_limits<int>::max());
    case Span: {
      const auto ends = split(text, ':');
      if (ends.size() > 2 || ends.front() != ends.back()) return std::nullopt;
      return read_integer(ends.front(), 1, std::numeric_limits<int>::max());
    }
    case Whole:
      return read_integer(text, 0);
    case Positive:
    case Number:
      return read_number(text, row.type);
    case Choice:
      return std::nullopt;
    case List:
      return read_list(text);
    default:
      return std::string(text);
  }
}

std::string_view describe_plain(Type type) {
  static const std::map<Type, std::string_view> descriptions{
      {Switch, "true or false"},
      {Boolean, "true or false"},
      {Count, "a whole number from 1"},
      {Span, "a whole number from 1, or `N:N`"},
      {Whole, "a whole number from 0"},
      {Positive, "a number above 0"},
      {Number, "a number from 0"},
      {Text, "text"},
      {FileName, "a path"},
      {List, "a list"},
      {Any, "anything"},
      {Feature, "a block with `enabled`"}};
  return descriptions.at(type);
}

}  // namespace

Reading read_value(const Key& key, std::string_view text) {
  const Row& row = *key.row;
  text = trim(text);
  const std::string word = lower_case(text);
  if (text.empty() || std::ranges::count(split(row.blank, ' '), word) > 0) return {};
  // Settings travel in variables and arguments, which the system limits.
  constexpr size_t most_bytes = size_t{64} << 10;
  if (text.size() > most_bytes && row.type != Any) return {.problem = "is longer than 64 KiB"};
  if (text.find('\0') != std::string_view::npos) return {.problem = "holds a NUL character"};
  if (auto value = read_by_type(row, text)) return {.text = std::move(*value)};
  if (word == "none" || word == "null") return {};

  auto problem = fmt::format("is '{}', but must be {}", printable(text), describe_type(row));
  if (row.type == Choice && !parse_number(text)) {
    problem += fmt::format(". Did you mean {}?", nearest(text, choices_of(row)));
  }
  return {.problem = problem};
}

std::vector<std::string> choices_of(const Row& row) {
  auto choices = split(row.choices, ' ');
  for (std::string& choice : choices) choice = split(choice, '=')[0];
  return choices;
}

std::string describe_type(const Row& row) {
  auto choices = choices_of(row);
  if (row.type == Choice) return fmt::format("one of {}", fmt::join(choices, ", "));
  std::erase_if(choices, [](const auto& choice) { return parse_number(choice).has_value(); });
  choices.emplace(choices.begin(), describe_plain(row.type));
  return fmt::to_string(fmt::join(choices, ", or "));
}

bool is_default(const Key& key, std::string_view value) {
  return lower_case(value) == lower_case(key.fallback);
}

bool is_refused(const Key& key, std::string_view value) {
  if (key.row->lacks.empty()) return false;
  if (key.row->refused.empty()) return !is_default(key, value);
  return std::ranges::count(split(key.row->refused, ' '), value) > 0;
}

std::string translate(const Row& row, const std::string& value) {
  for (const std::string& pair : split(row.mapping, ' ')) {
    const auto sides = split(pair, ':');
    if (sides[0] == value) return sides[1];
  }
  return value;
}

}  // namespace accel::detail
