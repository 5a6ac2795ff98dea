#include "cli/hostfile.hpp"

#include <unordered_map>
#include <utility>

#include "base/regex.hpp"
#include "base/report.hpp"
#include "base/text.hpp"
#include "config/reading/text_file.hpp"

namespace accel::detail {
namespace {

std::optional<Host> read_host(const std::string& line) {
  // The name reaches ssh's command line, so it must not start with "-" and pass for an option.
  const auto parts =
      regex_groups(R"((?i)([\w.@][\w.@-]*))"
                   R"((?:(?:\s*:\s*|\s+slots[\s=]+)(\d+)|\s+max[-_]slots[\s=]+\d+)*\s*(?:#.*)?)",
                   line);
  if (parts.empty()) return std::nullopt;
  const int64_t slots = parts[2].empty() ? 1 : parse_integer(parts[2]).value_or(0);
  if (slots < 1 || !std::in_range<int>(slots)) return std::nullopt;
  return Host{.name = parts[1], .slots = slots};
}

}  // namespace

std::vector<Host> read_hostfile(const std::filesystem::path& path) {
  std::vector<Host> hosts;
  std::unordered_map<std::string, size_t> places;
  const std::string file = printable(path.string());
  int number = 0;
  for (const std::string& line : split(normalize_text(read_small_file(path), file), '\n')) {
    ++number;
    if (line.empty() || line[0] == '#') continue;
    const auto host = read_host(line);
    if (!host) {
      fail("{}:{}: '{}' is not of the form `HOST slots=N`", file, number, printable(line));
    }
    const auto [place, is_new] = places.emplace(host->name, hosts.size());
    if (is_new) {
      hosts.push_back(*host);
    } else {
      hosts[place->second].slots += host->slots;
    }
  }
  if (hosts.empty()) fail("the hostfile {} lists no host", file);
  return hosts;
}

}  // namespace accel::detail
