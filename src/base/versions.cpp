#include <accel/capabilities.hpp>

#include <array>
#include <charconv>
#include <compare>
#include <limits>
#include <vector>

#include "base/build.hpp"
#include "base/report.hpp"
#include "base/text.hpp"

namespace accel {
namespace {

using detail::fail;

constexpr int64_t absent = std::numeric_limits<int64_t>::max();

// The members are in the order in which they are compared.
struct Version {
  std::vector<int64_t> release;
  int64_t stage = absent;  // Of a pre-release: alpha 0, beta 1, candidate 2.
  int64_t stage_number = 0;
  int64_t post = -1;
  int64_t development = absent;

  auto operator<=>(const Version&) const = default;
};

std::optional<int64_t> take_number(std::string_view& text) {
  int64_t number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc() || text.starts_with('-')) return std::nullopt;
  text.remove_prefix(end - text.begin());
  return number;
}

// Takes ".rc1", "-rc", "rc1" and the like, and returns the number.
std::optional<int64_t> take_suffix(std::string_view& text, std::string_view word) {
  const size_t separator = text.find_first_of(".-_") == 0 ? 1 : 0;
  if (!text.substr(separator).starts_with(word)) return std::nullopt;
  text.remove_prefix(separator + word.size());
  return take_number(text).value_or(0);
}

Version parse_version(std::string_view written) {
  const std::string lower = detail::lower_case(detail::trim(written));
  std::string_view text = std::string_view(lower).substr(0, lower.find('+'));
  if (text.starts_with('v')) text.remove_prefix(1);

  Version version;
  for (std::string_view rest = text; const auto number = take_number(rest); rest.remove_prefix(1)) {
    version.release.push_back(*number);
    text = rest;
    if (!rest.starts_with('.')) break;
  }
  constexpr std::array<std::pair<std::string_view, int>, 5> stages{
      {{"alpha", 0}, {"a", 0}, {"beta", 1}, {"b", 1}, {"rc", 2}}};
  for (const auto& [word, stage] : stages) {
    if (const auto number = take_suffix(text, word)) {
      version.stage = stage;
      version.stage_number = *number;
      break;
    }
  }
  version.post = take_suffix(text, "post").value_or(-1);
  version.development = take_suffix(text, "dev").value_or(absent);
  if (version.release.empty() || !text.empty()) {
    fail("'{}' is not a version such as 2.14, 2.14.1rc1 or 2.14.1+cpu", written);
  }
  if (version.development != absent && version.stage == absent && version.post < 0) {
    version.stage = -1;
  }
  while (!version.release.empty() && version.release.back() == 0) version.release.pop_back();
  return version;
}

}  // namespace

bool detail::built_with_cuda() { return ACCEL_HAS_CUDA; }

std::string version() { return ACCEL_VERSION; }

bool compare_versions(std::string_view version, std::string_view operation,
                      std::string_view other) {
  const auto order = parse_version(version) <=> parse_version(other);
  if (operation == "<") return order < 0;
  if (operation == "<=") return order <= 0;
  if (operation == "==") return order == 0;
  if (operation == "!=") return order != 0;
  if (operation == ">=") return order >= 0;
  if (operation == ">") return order > 0;
  fail("versions are compared with <, <=, ==, !=, >= or >, not with '{}'", operation);
}

}  // namespace accel
