// Parsing the text that users type, and formatting text for messages.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace accel::detail {

std::string lower_case(std::string_view text);
std::string upper_case(std::string_view text);
/// Without surrounding white space, no-break spaces included.
std::string_view trim(std::string_view text);
/// The trimmed parts between separators. Empty text has none.
std::vector<std::string> split(std::string_view text, char separator);

/// Takes true, yes, on, y, t and 1, and their opposites, in any case.
std::optional<bool> parse_boolean(std::string_view text);
/// Also takes a sign, an exponent, and underscores between digits. Never infinite or NaN.
std::optional<double> parse_number(std::string_view text);
/// Also takes whole numbers written as 2.0 or 1e8.
std::optional<int64_t> parse_integer(std::string_view text);

template <typename Map>
std::vector<std::string> map_keys(const Map& map) {
  std::vector<std::string> keys;
  keys.reserve(map.size());
  for (const auto& entry : map) keys.emplace_back(entry.first);
  return keys;
}

/// The candidate that takes the fewest edits to reach, ignoring case. Empty if there are none.
std::string nearest(std::string_view word, std::span<const std::string> candidates);
/// Whether the word is two edits or fewer from a name, ignoring case. For a name of up to four
/// letters, it must be one edit, or the same letters in another order.
bool is_misspelling(std::string_view word, std::span<const std::string> names);

/// For a message: one line of limited length, with control characters escaped.
std::string printable(std::string_view text, size_t longest = 200);
/// The local date and time, in a format such as "%F %T".
std::string local_time(const char* format);
/// The words as a POSIX shell would have to be given them.
std::string shell_quoted(std::span<const std::string> words);

}  // namespace accel::detail
