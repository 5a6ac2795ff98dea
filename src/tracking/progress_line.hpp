// The text of a progress bar.
#pragma once

#include <accel/progress.hpp>

namespace accel::detail {

struct Progress {
  ProgressBarOptions options;
  int64_t done = 0;
  double seconds = 0;
  /// Units per second, or 0 until that is known.
  double rate = 0;
  std::string postfix{};
};

/// Renders a line with a bar that is narrower than `columns`. For 0 columns it has no bar or limit.
std::string progress_line(const Progress& progress, int columns);

}  // namespace accel::detail
