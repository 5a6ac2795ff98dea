#include "comm/background_queue.hpp"

#include <c10/core/StreamGuard.h>

#include "base/phases.hpp"
#include "torch_internals/streams.hpp"

namespace accel::detail {
namespace {

// The allocator may reuse a tensor's memory as soon as it is freed, for work on the stream that
// made it. So the work's tensors are kept until that stream waits for the side stream. Recording
// their use instead would free them at a time that varies, and let the reserved memory grow.
class Launched {
 public:
  Launched(c10::Stream side, std::function<void(Communicator&)> work)
      : device_(side.device()), done_(mark(side)), work_(std::move(work)) {}
  ~Launched() {
    try {
      join();
    } catch (const c10::Error&) {  // NOLINT(*-empty-catch): a broken GPU says so again next time.
    }
  }

  void join() {
    if (work_) done_.block(current_stream(device_));
    work_ = nullptr;
  }

 private:
  c10::Device device_;
  c10::Event done_;
  std::function<void(Communicator&)> work_;
};

}  // namespace

BackgroundQueue::BackgroundQueue(std::shared_ptr<Communicator> communicator, c10::Device device)
    : communicator_(std::move(communicator)) {
  if (device.is_cpu()) {
    thread_ = std::jthread([this](const std::stop_token& stop) { run(stop); });
  } else {
    stream_ = make_side_stream(device);
  }
}

BackgroundQueue::~BackgroundQueue() { communicator_->cancel(); }

std::future<void> BackgroundQueue::start(std::function<void(Communicator&)> work) {
  if (stream_) return launch(*stream_, std::move(work));
  // The future would keep the task, and so its tensors, alive.
  std::packaged_task<void()> task(
      [this, work = std::move(work)]() mutable { std::exchange(work, nullptr)(*communicator_); });
  auto done = task.get_future();
  {
    const std::scoped_lock lock(mutex_);
    queue_.push_back(std::move(task));
  }
  started_.notify_one();
  return done;
}

std::future<void> BackgroundQueue::launch(c10::Stream stream,
                                          std::function<void(Communicator&)> work) {
  mark(current_stream(stream.device())).block(stream);
  std::exception_ptr error;
  try {
    const c10::StreamGuard on_side(stream);
    work(*communicator_);
  } catch (...) {
    error = std::current_exception();
  }
  return std::async(std::launch::deferred,
                    [launched = std::make_unique<Launched>(stream, std::move(work)), error] {
                      launched->join();
                      if (error) std::rethrow_exception(error);
                    });
}

void BackgroundQueue::run(const std::stop_token& stop) {
  leave_thread_out_of_phases();
  sleep_in_waits_on_this_thread();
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
