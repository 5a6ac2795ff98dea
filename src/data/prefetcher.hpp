#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <vector>

#include "data/rounds.hpp"

namespace accel::detail {

/// One data rank's batch.
struct BuiltBatch {
  Erased batch{};
  /// The rows at the end that only repeat samples.
  int64_t padding_rows = 0;
};

/// Builds rounds ahead on worker threads, or with none on demand, and hands them over in order.
class Prefetcher {
 public:
  struct Options {
    int64_t workers = 0;
    /// The most rounds in the queue.
    int64_t depth = 1;
    /// If false, only the thread that calls `peek` uses the cutter.
    bool cuts_on_workers = false;
  };
  using Build = std::function<std::vector<BuiltBatch>(const Round&)>;

  struct Slot {
    Round round;
    std::vector<BuiltBatch> batches{};
    /// What building the batches threw.
    std::exception_ptr error{};
    bool is_claimed = false;
    bool is_built = false;
  };

  /// The cutter must outlive the prefetcher.
  Prefetcher(Cutter& cutter, Build build, Options options)
      : cutter_(cutter), build_(std::move(build)), options_(options) {}
  ~Prefetcher() { pause(); }

  /// The next round's rows, without waiting for its batches. Empty at the end.
  std::vector<int64_t> peek();
  /// The round that `peek` has just described.
  Slot take();
  /// Waits for what the workers are doing, and ends them until the next call. Nothing is lost.
  void pause();

 private:
  void start_workers();
  void work(const std::stop_token& stop);
  [[nodiscard]] bool has_room() const;
  // `cut` and `build` release the lock while they work.
  void cut(std::unique_lock<std::mutex>& lock);
  void build(Slot& slot, std::unique_lock<std::mutex>& lock);

  Cutter& cutter_;
  Build build_;
  Options options_;
  std::mutex mutex_;
  std::condition_variable_any has_work_;
  std::condition_variable has_result_;
  std::deque<Slot> queue_;
  bool is_cutting_ = false;
  bool has_ended_ = false;
  std::vector<std::jthread> workers_;
};

}  // namespace accel::detail
