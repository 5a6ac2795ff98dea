#include "cli/failure_mark.hpp"

#include <fmt/format.h>

#include <random>
#include <utility>

#include "base/text.hpp"

namespace accel::detail {
namespace {

constexpr char record_separator = '\x1e';

}  // namespace

std::string make_failure_token() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}", random(), random());
}

std::string note_mark(std::string_view token, std::string_view note) {
  return fmt::format("{}{}{}\n", record_separator, token, note);
}

std::string failure_mark(std::string_view token, int exit_code) {
  return note_mark(token, std::to_string(exit_code));
}

FailureMarkReader::FailureMarkReader(std::string_view token)
    : start_(fmt::format("{}{}", record_separator, token)) {}

std::string FailureMarkReader::pass(std::string_view text) {
  if (text.empty()) return std::exchange(held_, {});
  std::string shown = std::exchange(held_, {}).append(text);
  for (size_t at = 0; (at = shown.find(record_separator, at)) != std::string::npos;) {
    if (!start_.starts_with(shown.substr(at, start_.size()))) {
      ++at;
      continue;
    }
    const size_t end = shown.find('\n', at);
    if (end == std::string::npos) {
      held_ = shown.substr(at);
      return shown.erase(at);
    }
    const size_t code = at + start_.size();
    const std::string content = shown.substr(code, end - code);
    const auto number = parse_integer(content);
    if (!number) notes_.push_back(content);
    if (number && !exit_code_) exit_code_ = static_cast<int>(*number);
    shown.erase(at, end + 1 - at);
  }
  return shown;
}

}  // namespace accel::detail
