#pragma once

#include <atomic>
#include <memory>

#include "base/waiting.hpp"
#include "comm/mpi_communicator.hpp"
#include "comm/shared_segment.hpp"

namespace accel::detail {

/// The ranks of one host, which can share memory. Its calls are collective among them.
class HostGroup {
 public:
  /// Null on all of `ranks` if they cannot share memory. `job_rank` names this rank in errors.
  static std::unique_ptr<HostGroup> create(std::shared_ptr<MpiTransport> ranks, int job_rank,
                                           Seconds timeout);

  [[nodiscard]] int rank() const { return ranks_->rank(); }
  [[nodiscard]] int size() const { return ranks_->size(); }

  /// Also makes every rank's earlier writes to shared memory visible to the others.
  void barrier();

  static constexpr size_t most_exchanged_bytes = 56;
  /// An all-gather of a few bytes per rank, at the cost of one barrier.
  void exchange(void* whole, const void* part, size_t bytes);

  /// Null on all ranks if the memory cannot be had.
  std::shared_ptr<SharedSegment> allocate(int64_t bytes) {
    return SharedSegment::create(*ranks_, bytes);
  }

  /// As `Communicator::cancel`.
  void cancel();

 private:
  HostGroup() = default;
  [[nodiscard]] std::atomic_ref<uint64_t> arrivals(int rank) const;

  std::shared_ptr<MpiTransport> ranks_;
  std::shared_ptr<SharedSegment> counters_;
  std::vector<int64_t> job_ranks_;
  Seconds timeout_{};
  std::atomic<bool> cancelled_ = false;
};

}  // namespace accel::detail
