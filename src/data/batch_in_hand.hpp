#pragma once

#include <cstdint>

namespace accel::detail {

/// The batch that the program is training on: that of the innermost loop over a prepared loader.
struct BatchInHand {
  /// Numbers prepared loaders from 1, alike on all ranks. It is 0 if there is no such batch.
  int64_t loader = 0;
  /// Counts the batches that the loader has handed out.
  int64_t serial = 0;
  bool is_last = false;

  /// The samples on this rank, and their mean over the data ranks.
  int64_t rows = 1;
  double mean_rows = 1;
  /// Some ranks have more samples than others.
  bool is_uneven = false;
  /// If this rank has no samples but repeats others', how many.
  int64_t padding_rows = 0;
  /// The first data rank that has samples.
  int first_with_rows = 0;
};

}  // namespace accel::detail
