#include "base/regex.hpp"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>
#include <memory>

#include "base/report.hpp"
#include "base/text.hpp"

namespace accel::detail {
namespace {

// Null for an invalid pattern, whose code is then in `error`.
auto compile_regex(const std::string& pattern, int& error) {
  PCRE2_SIZE offset = 0;
  return std::unique_ptr<pcre2_code, void (*)(pcre2_code*)>(
      pcre2_compile(reinterpret_cast<PCRE2_SPTR>(pattern.c_str()), pattern.size(),
                    PCRE2_ANCHORED | PCRE2_ENDANCHORED, &error, &offset, nullptr),
      pcre2_code_free);
}

std::string describe_regex_error(int error) {
  std::array<PCRE2_UCHAR, 256> text{};
  pcre2_get_error_message(error, text.data(), text.size());
  return reinterpret_cast<const char*>(text.data());
}

}  // namespace

std::string regex_problem(const std::string& pattern) {
  int error = 0;
  return compile_regex(pattern, error) ? "" : describe_regex_error(error);
}

std::vector<std::string> regex_groups(const std::string& pattern, const std::string& text) {
  int status = 0;
  const auto code = compile_regex(pattern, status);
  if (!code)
    fail("'{}' is not a regular expression: {}", printable(pattern), describe_regex_error(status));
  const std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> match(
      pcre2_match_data_create_from_pattern(code.get(), nullptr), pcre2_match_data_free);
  status = pcre2_match(code.get(), reinterpret_cast<PCRE2_SPTR>(text.c_str()), text.size(), 0, 0,
                       match.get(), nullptr);
  if (status == PCRE2_ERROR_NOMATCH) return {};
  if (status < 0) {
    fail("cannot match '{}' against '{}': {}. Simplify the pattern.", printable(pattern),
         printable(text), describe_regex_error(status));
  }
  std::vector<std::string> groups(pcre2_get_ovector_count(match.get()));
  const PCRE2_SIZE* ends = pcre2_get_ovector_pointer(match.get());
  for (std::string& group : groups) {
    if (ends[0] != PCRE2_UNSET) group = text.substr(ends[0], ends[1] - ends[0]);
    ends += 2;
  }
  return groups;
}

}  // namespace accel::detail
