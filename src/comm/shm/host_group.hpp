#pragma once

#include <atomic>
#include <memory>

#include "comm/host_transport.hpp"
#include "comm/shm/shared_segment.hpp"

namespace accel::detail {

/// The ranks of one host, which can share memory. Its calls are collective among them.
class HostGroup {
 public:
  /// Returns null on all of `ranks` if they cannot share memory.
  static std::unique_ptr<HostGroup> create(std::shared_ptr<HostTransport> ranks);

  [[nodiscard]] int rank() const { return ranks_->rank(); }
  [[nodiscard]] int size() const { return ranks_->size(); }

  /// Waits for all ranks, and makes their earlier writes to shared memory visible to each other.
  void barrier();

  static constexpr size_t most_exchanged_bytes = 56;
  /// An all-gather of a few bytes per rank, at the cost of one barrier.
  void exchange(void* whole, const void* part, size_t bytes);

  /// Null on all ranks if the memory cannot be had.
  std::shared_ptr<SharedSegment> allocate(int64_t bytes) {
    return SharedSegment::create(*ranks_, bytes);
  }

  [[nodiscard]] HostTransport& transport() const { return *ranks_; }
  void cancel() { ranks_->cancel(); }

 private:
  HostGroup() = default;
  [[nodiscard]] std::atomic_ref<uint64_t> arrivals(int rank) const;

  std::shared_ptr<HostTransport> ranks_;
  std::shared_ptr<SharedSegment> counters_;
};

}  // namespace accel::detail
