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
  /// Extra rows that repeat samples: other ranks' if this one has none, or else its only one.
  int64_t padding_rows = 0;
  /// The first data rank that has samples.
  int first_with_rows = 0;

  /// The part of this rank's batch that is not padding.
  [[nodiscard]] double real_share() const {
    return padding_rows == 0 ? 1
                             : static_cast<double>(rows) / static_cast<double>(rows + padding_rows);
  }
  /// How many of `results`, from the first, belong to real samples, if each row gave equally many.
  [[nodiscard]] int64_t real_among(int64_t results) const {
    if (padding_rows == 0 || results % (rows + padding_rows) != 0) return results;
    return results / (rows + padding_rows) * rows;
  }
};

}  // namespace accel::detail
