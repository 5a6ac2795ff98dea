#include "data/prefetcher.hpp"

#include <ATen/Parallel.h>

namespace accel::detail {

Prefetcher::Prefetcher(Rounds rounds, int64_t workers, int64_t depth)
    : rounds_(std::move(rounds)), depth_(depth) {
  for (int64_t worker = 0; worker < workers; ++worker) {
    workers_.emplace_back([this](const std::stop_token& stop) { work(stop); });
  }
}

std::packaged_task<std::vector<Erased>()> Prefetcher::cut_next() {
  Slot slot;
  std::packaged_task<std::vector<Erased>()> task;
  try {
    if (auto round = rounds_()) {
      slot.shares = std::move(round->shares);
      task = decltype(task)(std::move(round->build));
    }
  } catch (...) {
    task = decltype(task)([error = std::current_exception()]() -> std::vector<Erased> {
      std::rethrow_exception(error);
    });
  }
  const std::scoped_lock lock(mutex_);
  ended_ = !slot.shares;
  if (task.valid()) {
    slot.batches = task.get_future();
    queue_.push_back(std::move(slot));
  }
  changed_.notify_all();
  return task;
}

void Prefetcher::work(const std::stop_token& stop) {
  at::init_num_threads();  // Otherwise each worker's operations would use every core.
  while (true) {
    std::unique_lock turn(cutting_);
    {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, stop, [&] { return ended_ || queue_.size() < depth_; });
      if (ended_ || stop.stop_requested()) return;
    }
    auto task = cut_next();
    turn.unlock();
    if (task.valid()) task();
  }
}

Prefetcher::~Prefetcher() {
  // All at once: a worker may be waiting for its turn behind one that is waiting for room.
  for (auto& worker : workers_) worker.request_stop();
}

std::vector<Share> Prefetcher::peek(int64_t ranks) {
  if (workers_.empty() && queue_.empty() && !ended_) unbuilt_ = cut_next();
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return ended_ || !queue_.empty(); });
  if (queue_.empty()) return {};
  return queue_.front().shares.value_or(std::vector(ranks, Share{.rows = 1, .real = 1}));
}

std::vector<Erased> Prefetcher::take() {
  std::unique_lock lock(mutex_);
  auto batches = std::move(queue_.front().batches);
  queue_.pop_front();
  changed_.notify_all();
  lock.unlock();
  if (workers_.empty()) unbuilt_();
  return batches.get();
}

}  // namespace accel::detail
