#include "cli/hostfile.hpp"

#include <algorithm>
#include <cctype>
#include <sstream>
#include <unordered_map>
#include <utility>

#include "base/report.hpp"
#include "base/text.hpp"
#include "config/reading/text_file.hpp"

namespace accel::detail {
namespace {

// The name reaches ssh's command line, where it must not pass for an option.
bool is_host_name(std::string_view name) {
  return !name.empty() && name[0] != '-' && std::ranges::all_of(name, [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '.' || letter == '-' || letter == '_' ||
           letter == '@';
  });
}

std::optional<Host> read_line(std::string line) {
  std::ranges::replace(line, '=', ' ');
  if (const size_t colon = line.find(':'); colon != std::string::npos) {
    line.replace(colon, 1, " slots ");
  }
  std::istringstream words(line);
  Host host{.name = {}, .slots = 1};
  words >> host.name;
  for (std::string key; words >> key;) {
    std::string value;
    words >> value;
    const int64_t count = parse_integer(value).value_or(0);
    if (count < 1 || !std::in_range<int>(count)) return std::nullopt;
    key = lower_case(key);
    if (key == "slots") {
      host.slots = count;
    } else if (key != "max_slots" && key != "max-slots") {
      return std::nullopt;
    }
  }
  return is_host_name(host.name) ? std::optional(host) : std::nullopt;
}

}  // namespace

std::vector<Host> read_hostfile(const std::filesystem::path& path) {
  std::vector<Host> hosts;
  std::unordered_map<std::string, size_t> places;
  int number = 0;
  for (const std::string& line : split(read_text_file(path), '\n')) {
    ++number;
    if (line.empty() || line[0] == '#') continue;
    const auto host = read_line(line.substr(0, line.find('#')));
    if (!host) {
      fail("{}:{}: '{}' is not of the form `HOST slots=N`", printable(path.string()), number,
           printable(line));
    }
    const auto [place, is_new] = places.emplace(host->name, hosts.size());
    if (is_new) {
      hosts.push_back(*host);
    } else {
      hosts[place->second].slots += host->slots;
    }
  }
  if (hosts.empty()) fail("the hostfile {} lists no host", printable(path.string()));
  return hosts;
}

}  // namespace accel::detail
