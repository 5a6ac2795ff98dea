#pragma once

#include <condition_variable>
#include <deque>
#include <future>
#include <mutex>
#include <thread>
#include <vector>

#include "data/rounds.hpp"

namespace accel::detail {

/// Builds rounds ahead on worker threads, or with none on demand, and hands them over in order.
/// What a dataset throws comes out of the `take` for the round that it was thrown in.
class Prefetcher {
 public:
  Prefetcher(Rounds rounds, int64_t workers, int64_t depth);
  Prefetcher(const Prefetcher&) = delete;
  Prefetcher& operator=(const Prefetcher&) = delete;
  /// Waits for the batches that workers are building.
  ~Prefetcher();

  /// The next round's shares, without building it; empty at the end. If cutting that round failed,
  /// `Share{.rows = 1, .real = 1}` stands in, so that the loop goes on to the error.
  std::vector<Share> peek(int64_t ranks);

  /// The batches of the round that `peek` has just described.
  std::vector<Erased> take();

 private:
  struct Slot {
    std::optional<std::vector<Share>> shares;  // Unset if cutting failed.
    std::future<std::vector<Erased>> batches;
  };

  /// Queues the next round. Returns its `batches`, or nothing at the end.
  std::packaged_task<std::vector<Erased>()> cut_next();
  void work(const std::stop_token& stop);

  Rounds rounds_;
  size_t depth_;
  std::mutex cutting_;  // Held while `rounds_` runs, which for a stream may take long.
  std::mutex mutex_;    // Guards the queue and `ended_`.
  std::condition_variable_any changed_;
  std::deque<Slot> queue_;
  bool ended_ = false;
  std::packaged_task<std::vector<Erased>()> unbuilt_;  // Only without workers.
  std::vector<std::jthread> workers_;
};

}  // namespace accel::detail
