#include <accel/capabilities.hpp>

#include <compare>
#include <limits>
#include <vector>

#include "base/build.hpp"
#include "base/regex.hpp"
#include "base/report.hpp"
#include "base/text.hpp"

namespace accel {
namespace {

using detail::fail;

constexpr int64_t absent = std::numeric_limits<int64_t>::max();

// The members are in the order in which they are compared.
struct Version {
  std::vector<int64_t> release{};
  int64_t stage = absent;  // A pre-release's first letter: 'a', 'b' or 'r'.
  int64_t stage_number = 0;
  int64_t post = -1;
  int64_t development = absent;

  auto operator<=>(const Version&) const = default;
};

Version parse_version(std::string_view written) {
  const auto parts =
      detail::regex_groups(R"(v?(\d{1,18}(?:\.\d{1,18})*)(?:[._-]?(alpha|a|beta|b|rc)(\d{0,18}))?)"
                           R"((?:[._-]?(post)(\d{0,18}))?(?:[._-]?(dev)(\d{0,18}))?(?:\+.*)?)",
                           detail::lower_case(detail::trim(written)));
  if (parts.empty()) fail("'{}' is not a version such as 2.14, 2.14.1rc1 or 2.14.1+cpu", written);
  const auto number = [](const std::string& text) {
    return detail::parse_integer(text).value_or(0);
  };
  Version version{.stage = parts[2].empty() ? absent : static_cast<uint8_t>(parts[2][0]),
                  .stage_number = number(parts[3]),
                  .post = parts[4].empty() ? -1 : number(parts[5]),
                  .development = parts[6].empty() ? absent : number(parts[7])};
  for (const auto& part : detail::split(parts[1], '.')) version.release.push_back(number(part));
  // 2.1.dev1 comes before 2.1a0.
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
