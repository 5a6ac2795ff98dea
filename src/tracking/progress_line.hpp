// The text of a progress bar.
#pragma once

#include <accel/progress.hpp>

namespace accel::detail {

struct Progress {
  ProgressBarOptions options;
  int64_t done = 0;
  double seconds = 0;
  /// Per second. 0 until it is known.
  double rate = 0;
  std::string postfix{};
};

/// With 0 `columns` it is a plain line of any length. Otherwise it has a bar, and is narrower.
std::string progress_line(const Progress& progress, int columns);

}  // namespace accel::detail
