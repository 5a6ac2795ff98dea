#include "data/prefetcher.hpp"

#include <ATen/Parallel.h>

namespace accel::detail {

bool Prefetcher::has_room() const {
  return !has_ended_ && !is_cutting_ && std::ssize(queue_) < options_.depth;
}

void Prefetcher::cut(std::unique_lock<std::mutex>& lock) {
  is_cutting_ = true;
  lock.unlock();
  auto round = cutter_.next();
  lock.lock();
  is_cutting_ = false;
  has_ended_ = !round;
  if (round) queue_.push_back({.round = *std::move(round)});
  has_work_.notify_one();
  has_result_.notify_one();
}

void Prefetcher::build(Slot& slot, std::unique_lock<std::mutex>& lock) {
  slot.is_claimed = true;
  lock.unlock();
  try {
    slot.batches = build_(slot.round);
  } catch (...) {
    slot.error = std::current_exception();
  }
  lock.lock();
  slot.is_built = true;
  has_result_.notify_one();
}

void Prefetcher::work(const std::stop_token& stop) {
  at::init_num_threads();  // Otherwise each worker's operations would use every core.
  std::unique_lock lock(mutex_);
  const auto unclaimed = [&] { return std::ranges::find(queue_, false, &Slot::is_claimed); };
  const auto has_work = [&] {
    return unclaimed() != queue_.end() || (options_.cuts_on_workers && has_room());
  };
  while (has_work_.wait(lock, stop, has_work) && !stop.stop_requested()) {
    const auto slot = unclaimed();
    slot != queue_.end() ? build(*slot, lock) : cut(lock);
  }
}

void Prefetcher::start_workers() {
  while (std::ssize(workers_) < options_.workers)
    workers_.emplace_back([this](const std::stop_token& stop) { work(stop); });
}

void Prefetcher::pause() {
  for (auto& worker : workers_) worker.request_stop();
  workers_.clear();
}

std::vector<int64_t> Prefetcher::peek() {
  start_workers();
  std::unique_lock lock(mutex_);
  while ((workers_.empty() || !options_.cuts_on_workers) && has_room()) cut(lock);
  has_result_.wait(lock, [&] { return has_ended_ || !queue_.empty(); });
  return queue_.empty() ? std::vector<int64_t>() : queue_.front().round.rows;
}

Prefetcher::Slot Prefetcher::take() {
  start_workers();
  std::unique_lock lock(mutex_);
  if (workers_.empty()) build(queue_.front(), lock);
  has_result_.wait(lock, [&] { return queue_.front().is_built; });
  Slot slot = std::move(queue_.front());
  queue_.pop_front();
  if (options_.cuts_on_workers) has_work_.notify_one();
  return slot;
}

}  // namespace accel::detail
