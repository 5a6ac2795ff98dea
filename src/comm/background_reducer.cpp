#include "comm/background_reducer.hpp"

namespace accel::detail {

BackgroundReducer::BackgroundReducer(std::shared_ptr<Communicator> communicator)
    : communicator_(std::move(communicator)),
      thread_([this](const std::stop_token& stop) { run(stop); }) {}

BackgroundReducer::~BackgroundReducer() { communicator_->cancel(); }

std::future<void> BackgroundReducer::start_all_reduce(at::Tensor tensor, ReduceOp op) {
  std::packaged_task<void()> task(
      [this, tensor = std::move(tensor), op] { communicator_->all_reduce(tensor, op); });
  auto done = task.get_future();
  {
    const std::scoped_lock lock(mutex_);
    queue_.push_back(std::move(task));
  }
  started_.notify_one();
  return done;
}

void BackgroundReducer::run(const std::stop_token& stop) {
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
