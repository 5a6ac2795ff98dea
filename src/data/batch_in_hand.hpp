#pragma once

#include <cstdint>

namespace accel::detail {

/// The batch that the innermost loop over a prepared loader is at.
struct BatchInHand {
  /// Numbers prepared loaders from 1, alike on all ranks. It is 0 outside any such loop.
  int64_t loader = 0;
  /// Counts the batches that the loader has handed out.
  int64_t serial = 0;
  int64_t epoch = 0;
  /// Where in the epoch the ranks' batches begin. Negative if each rank has its own position.
  int64_t first_sample = -1;
  bool is_last = false;
};

}  // namespace accel::detail
