// Regular expressions that users give.
#pragma once

#include <string>

namespace accel::detail {

inline constexpr size_t longest_pattern = 4096;

/// Whether the text is a regular expression that stays within `longest_pattern` when repeats such
/// as `{3}` are written out. `std::regex` recurses for each part, so more could overflow the stack.
bool is_usable_pattern(const std::string& text);

}  // namespace accel::detail
