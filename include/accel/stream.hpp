#pragma once

#include <cstdint>

namespace accel {

/// What a `DataLoader` passes to a stream's `reset(const StreamContext&)` before it reads from the
/// start.
struct StreamContext {
  /// How often the stream has been read to its end.
  int64_t epoch = 0;
  /// For shuffling. It is the same on all ranks, and new each time.
  uint64_t seed = 0;
  /// The stream must yield only part `rank` of `ranks` disjoint parts. There is one part unless the
  /// loader is `pre_sharded`. After a restart on another number of ranks, these are the old job's.
  int64_t rank = 0;
  int64_t ranks = 1;
};

}  // namespace accel
