#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <unordered_map>

namespace accel::detail {

/// Keeps freed blocks of memory for later requests of about their size. The system would take a
/// large block back, and clear each of its pages again at its next use.
///
/// It never holds more than 1.5 times the most that was in use at once. Not thread-safe.
class BlockCache {
 public:
  BlockCache() = default;
  BlockCache(const BlockCache&) = delete;
  BlockCache& operator=(const BlockCache&) = delete;
  ~BlockCache() { clear(); }

  /// Null if the system has no memory left.
  void* take(size_t bytes);
  /// Returns false for an address that is not from `take`.
  bool give_back(void* block);
  /// Returns the blocks that are not in use to the system.
  void clear();
  [[nodiscard]] size_t kept_bytes() const { return kept_bytes_; }

 private:
  void drop_oldest();

  std::unordered_map<void*, size_t> in_use_;
  /// By size, and then by the order in which they were freed.
  std::map<std::pair<size_t, uint64_t>, void*> kept_;
  uint64_t frees_ = 0;
  size_t kept_bytes_ = 0;
  size_t used_bytes_ = 0;
  size_t peak_bytes_ = 0;
};

}  // namespace accel::detail
