#include "cli/noise_filter.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "base/text.hpp"

namespace accel::detail {
namespace {

// mpirun's messages stand between two of these.
constexpr std::string_view rule =
    "--------------------------------------------------------------------------\n";

// Every line must be mpirun's, since a rank's may have landed among them.
bool is_noise(std::string_view message) {
  constexpr std::array phrases{"detected that one or more processes exited with non-zero status",
                               "The first process to do so was:",
                               "Process name: [",
                               "Exit code: ",
                               "Primary job  terminated normally",
                               "Per user-direction, the job has been aborted"};
  const auto lines = split(trim(message), '\n');
  return !lines.empty() && std::ranges::all_of(lines, [&](const std::string& line) {
    const auto has = [&](const char* phrase) { return line.find(phrase) != std::string::npos; };
    return line.empty() || std::ranges::any_of(phrases, has);
  });
}

}  // namespace

std::string NoiseFilter::pass(std::string_view text) {
  if (text.empty()) return std::exchange(held_, {});
  std::string shown = std::exchange(held_, {}).append(text);
  for (size_t at = 0; (at = shown.find(": Forwarding signal ")) != std::string::npos;) {
    const size_t begin = shown.rfind('\n', at) + 1;
    const size_t end = shown.find('\n', at);
    if (end == std::string::npos) break;
    shown.erase(begin, end + 1 - begin);
  }
  for (size_t begin = 0; (begin = shown.find(rule, begin)) != std::string::npos;) {
    const size_t body = begin + rule.size();
    const size_t end = shown.find(rule, body);
    constexpr size_t longest = 1000;
    if (end == std::string::npos) {
      if (shown.size() - begin > longest) break;
      held_ = shown.substr(begin);
      return shown.erase(begin);
    }
    if (is_noise(std::string_view(shown).substr(body, end - body))) {
      shown.erase(begin, end + rule.size() - begin);
    } else {
      begin = end;
    }
  }
  return shown;
}

}  // namespace accel::detail
