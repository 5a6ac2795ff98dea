#pragma once

namespace accel::detail {

/// While alive, this thread's large CPU tensors can take the place of freed ones of the same size.
///
/// LibTorch allocates with posix_memalign, for which glibc looks for more than the size. So the
/// hole that a freed gradient leaves is too small for the next, and a sharded backward would grow
/// the heap by the whole model. A CPU allocator that the program has installed is left alone.
class ReuseFreedMemory {
 public:
  ReuseFreedMemory();
  ReuseFreedMemory(const ReuseFreedMemory&) = delete;
  ReuseFreedMemory& operator=(const ReuseFreedMemory&) = delete;
  ~ReuseFreedMemory();
};

/// While one is alive, all threads' large CPU tensors come from a `BlockCache`, so that a step
/// reuses the memory of the one before. A CPU allocator that the program has installed is left
/// alone.
class KeepFreedMemory {
 public:
  KeepFreedMemory();
  KeepFreedMemory(const KeepFreedMemory&) = delete;
  KeepFreedMemory& operator=(const KeepFreedMemory&) = delete;
  ~KeepFreedMemory();
};

}  // namespace accel::detail
