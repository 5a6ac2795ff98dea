// Regular expressions, through PCRE2. `std::regex` can overflow the stack on a user's pattern.
#pragma once

#include <string>
#include <vector>

namespace accel::detail {

/// Why the pattern is not a regular expression. Empty if it is one.
std::string regex_problem(const std::string& pattern);

/// If the whole text matches, returns it and then each group, with "" for an unused one. Otherwise
/// returns nothing. Throws if the pattern is invalid, or backtracks too much.
std::vector<std::string> regex_groups(const std::string& pattern, const std::string& text);

}  // namespace accel::detail
