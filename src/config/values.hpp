// Reads a value by its key's type, whatever YAML would make of it.
#pragma once

#include "config/schema.hpp"

namespace accel::detail {

struct Reading {
  /// The value in its canonical spelling. Empty if it means "not set".
  std::string text{};
  /// Empty for a valid value. Otherwise a phrase to follow the key's name, such as "is 'x',
  /// but...".
  std::string problem{};
};

Reading read_value(const Key& key, std::string_view text);

/// What keys of this row take, such as "a whole number from 1".
std::string describe_type(const Row& row);
/// The row's choices, without their synonyms.
std::vector<std::string> choices_of(const Row& row);

bool is_default(const Key& key, std::string_view value);
bool is_refused(const Key& key, std::string_view value);
/// The value for the row's target. Empty if it sets nothing.
std::string translate(const Row& row, const std::string& value);

}  // namespace accel::detail
