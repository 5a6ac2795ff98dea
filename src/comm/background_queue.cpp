#include "comm/background_queue.hpp"

namespace accel::detail {

BackgroundQueue::BackgroundQueue(std::shared_ptr<Communicator> communicator)
    : communicator_(std::move(communicator)),
      thread_([this](const std::stop_token& stop) { run(stop); }) {}

BackgroundQueue::~BackgroundQueue() { communicator_->cancel(); }

std::future<void> BackgroundQueue::start(std::function<void(Communicator&)> work) {
  std::packaged_task<void()> task([this, work = std::move(work)] { work(*communicator_); });
  auto done = task.get_future();
  {
    const std::scoped_lock lock(mutex_);
    queue_.push_back(std::move(task));
  }
  started_.notify_one();
  return done;
}

void BackgroundQueue::run(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (started_.wait(lock, stop, [&] { return !queue_.empty(); }) && !stop.stop_requested()) {
    auto task = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    task();
    lock.lock();
  }
}

}  // namespace accel::detail
