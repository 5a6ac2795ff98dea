#include "base/environment.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "base/fingerprint.hpp"
#include "base/text.hpp"
#include "base/variables.hpp"

namespace accel::detail {
namespace {

// Claims are separated by semicolons, and each is PROCESS,FINGERPRINT,NAME,NAME...
constexpr const char* claims_variable = "ACCEL_CLAIMS";

Environment inherited_environment() {
  std::vector<std::string> entries;
  for (char* const* entry = environ; *entry != nullptr; ++entry) entries.emplace_back(*entry);
  return parse_environment(entries);
}

std::string fingerprint_of_values(const Environment& environment,
                                  std::span<const std::string> names) {
  std::string values;
  for (const std::string& name : names) values += variable_or_empty(environment, name) + '\0';
  return std::to_string(text_fingerprint(values));
}

bool is_own_claim(std::string_view claim) {
  return claim.starts_with(fmt::format("{},", getpid()));
}

}  // namespace

std::string variable_or_empty(const Environment& environment, std::string_view name) {
  const auto found = environment.find(name);
  return found == environment.end() ? "" : found->second;
}

std::optional<int64_t> integer_variable(const Environment& environment, std::string_view name) {
  return parse_integer(variable_or_empty(environment, name));
}

Environment parse_environment(const std::vector<std::string>& entries) {
  Environment environment;
  for (const std::string& entry : entries) {
    const size_t equals = entry.find('=');
    if (equals == std::string::npos) continue;
    environment.emplace(entry.substr(0, equals), entry.substr(equals + 1));
  }
  return environment;
}

Environment read_environment() {
  const Environment inherited = inherited_environment();
  Environment environment = inherited;
  environment.erase(claims_variable);
  for (const std::string& claim : split(variable_or_empty(inherited, claims_variable), ';')) {
    if (is_own_claim(claim)) {
      environment[claims_variable] += claim + ';';
      continue;
    }
    const auto fields = split(claim, ',');
    if (fields.size() < 3) continue;
    const auto names = std::span(fields).subspan(2);
    if (fields[1] != fingerprint_of_values(inherited, names)) continue;
    for (const std::string& name : names) environment.erase(name);
  }
  return environment;
}

void claim_variables(const std::vector<std::vector<std::string>>& groups) {
  const Environment inherited = inherited_environment();
  const Environment own = read_environment();
  const std::string earlier = variable_or_empty(inherited, claims_variable);
  auto claims = split(earlier, ';');
  std::erase_if(claims, is_own_claim);
  for (const auto& names : groups) {
    if (std::ranges::none_of(names, [&](const auto& name) { return own.contains(name); })) continue;
    claims.push_back(fmt::format("{},{},{}", getpid(), fingerprint_of_values(inherited, names),
                                 fmt::join(names, ",")));
  }
  const std::string value = fmt::to_string(fmt::join(claims, ";"));
  if (value != earlier) setenv(claims_variable, value.c_str(), 1);
}

}  // namespace accel::detail
