#include "tracking/progress_line.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "base/text.hpp"
#include "tracking/values.hpp"

namespace accel::detail {
namespace {

std::string clock_text(double seconds) {
  const int64_t whole = std::llround(std::min(seconds, 1e9));
  if (whole < 3600) return fmt::format("{}:{:02}", whole / 60, whole % 60);
  return fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}

std::string rate_text(double rate, const std::string& unit) {
  if (rate < 1) return fmt::format("{:.1f} s/{}", 1 / rate, unit);
  return fmt::format("{:.{}f} {}/s", rate, rate < 100 ? 1 : 0, unit);
}

}  // namespace

std::string progress_line(const Progress& progress, int columns) {
  const ProgressBarOptions& options = progress.options;
  const int64_t total = options.total.value_or(0);
  const double share =
      total > 0 ? std::min(1.0, static_cast<double>(progress.done) / static_cast<double>(total))
                : 1;
  std::string head = options.description.empty() ? "" : printable(options.description) + ": ";
  std::string tail = std::to_string(progress.done);
  if (options.total) {
    head += fmt::format("{:>3}% ", static_cast<int>(share * 100));
    tail += fmt::format("/{}", total);
  }
  tail += ", " + clock_text(progress.seconds);
  if (progress.rate > 0) {
    const auto left = static_cast<double>(total - progress.done);
    if (left > 0) tail += fmt::format(", {} left", clock_text(left / progress.rate));
    tail += ", " + rate_text(progress.rate, printable(options.unit));
  }
  if (!progress.postfix.empty()) tail += ", " + printable(progress.postfix);
  if (columns == 0) return head + tail;

  const int64_t width = std::min<int64_t>(40, columns - std::ssize(head) - std::ssize(tail) - 4);
  if (options.total && width >= 5) {
    const auto filled = static_cast<size_t>(share * static_cast<double>(width));
    head += fmt::format("[{:-<{}}] ", std::string(filled, '#'), width);
  }
  // A line that wraps could not be redrawn. No character takes more columns than it has bytes.
  return cut_to(columns - 1, head + tail);
}

}  // namespace accel::detail
