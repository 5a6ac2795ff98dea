#pragma once

#include <cstdint>

namespace accel {

/// What a `DataLoader` passes to a stream's `reset(const StreamContext&)` before it reads from the
/// start.
struct StreamContext {
  /// How often the stream has been read to its end.
  int64_t epoch = 0;
  /// A seed for shuffling. It is the same on all ranks, and new at each `reset`.
  uint64_t seed = 0;
  /// The stream must yield only part number `rank` of `ranks` disjoint parts. `ranks` is 1 unless
  /// the loader is `pre_sharded`. A stream that resumes on another number of ranks gets the values
  /// of the job that saved it.
  int64_t rank = 0;
  int64_t ranks = 1;
};

}  // namespace accel
