#include "config/patterns.hpp"

#include <algorithm>
#include <regex>
#include <vector>

#include "base/text.hpp"

namespace accel::detail {
namespace {

// The greater bound in "2" or "2,5", up to just past the limit.
size_t repeats_in(std::string_view bounds) {
  int64_t most = 1;
  for (const std::string& bound : split(bounds, ',')) {
    if (!bound.empty()) most = std::max(most, parse_integer(bound).value_or(longest_pattern + 1));
  }
  return std::min<size_t>(most, longest_pattern + 1);
}

bool is_short_when_written_out(std::string_view text) {
  size_t length = 0;
  size_t last_part = 0;  // The length of what a repeat here would apply to.
  std::vector<size_t> group_starts;
  bool in_class = false;
  for (size_t at = 0; at < text.size() && length <= longest_pattern; ++at) {
    const char letter = text[at];
    ++length;
    if (letter == '\\') {
      ++at;
      last_part = 1;
    } else if (in_class || letter == '[') {
      in_class = letter != ']';
      last_part = 1;
    } else if (letter == '(') {
      group_starts.push_back(length - 1);
    } else if (letter == ')' && !group_starts.empty()) {
      last_part = length - group_starts.back();
      group_starts.pop_back();
    } else if (letter == '{') {
      const size_t end = std::min(text.find('}', at), text.size());
      const size_t added = last_part * (repeats_in(text.substr(at + 1, end - at - 1)) - 1);
      length += added;
      last_part += added;
      at = end;
    } else {
      last_part = letter == '?' || letter == '*' || letter == '+' ? last_part + 1 : 1;
    }
  }
  return length <= longest_pattern;
}

}  // namespace

bool is_usable_pattern(const std::string& text) {
  if (text.size() > longest_pattern || !is_short_when_written_out(text)) return false;
  try {
    static_cast<void>(std::regex(text));
    return true;
  } catch (const std::regex_error&) {
    return false;
  }
}

}  // namespace accel::detail
