#include "tracking/tracker_thread.hpp"

#include <pthread.h>

#include <condition_variable>
#include <csignal>
#include <functional>
#include <mutex>
#include <set>

#include "base/report.hpp"

namespace accel::detail {
namespace {

size_t bytes_held_by(const LogRecord& record) {
  constexpr size_t per_value = 128;
  size_t bytes = per_value;
  for (const auto& [name, value] : record.values) {
    bytes += per_value + name.size();
    if (const auto* text = value.get_if<std::string>()) bytes += text->size();
    if (const auto* image = value.get_if<Image>()) bytes += image->pixels.nbytes();
    if (const auto* histogram = value.get_if<Histogram>()) bytes += histogram->values.nbytes();
  }
  return bytes;
}

}  // namespace

void block_signals_on_this_thread() {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
}

// The thread shares it, since a stuck thread outlives its `TrackerThread`.
struct TrackerThread::Worker {
  using Clock = std::chrono::steady_clock;

  // Waking up once a second, and not for each record, leaves the cores to training.
  void serve() {
    block_signals_on_this_thread();
    std::unique_lock lock(mutex);
    while (!is_closed) {
      changed.wait_for(lock, std::chrono::seconds(1), [&] { return is_closed || asked > served; });
      if (is_closed) return;
      const int64_t round = asked;
      auto taken = std::exchange(messages, {});
      bytes = 0;
      lock.unlock();
      for (const Message& message : std::exchange(taken, {})) {
        deliver(message);
        last_progress = Clock::now();
      }
      flush();
      last_progress = Clock::now();
      lock.lock();
      served = round;
      changed.notify_all();
    }
  }

  void deliver(const Message& message) {
    if (const auto* run = std::get_if<TrackerRun>(&message)) {
      flush();
      attempt([&] { tracker->start(*run); }, "could not start");
    } else if (const auto* record = std::get_if<LogRecord>(&message)) {
      attempt([&] { tracker->log(*record); }, "lost a record");
    } else {
      attempt([&] { tracker->flush(); }, "ends with values that it could not store");
      attempt([&] { tracker->finish(std::get<RunStatus>(message)); }, "could not finish");
    }
    needs_flush = !std::holds_alternative<RunStatus>(message);
  }

  void flush() {
    if (!needs_flush) return;
    needs_flush = !attempt([&] { tracker->flush(); }, "will try again");
    if (!needs_flush && warned.erase("will try again") > 0)
      warn(fmt::format("the {} tracker has caught up", name));
  }

  // Returns whether the call worked. Each `outcome` is warned of once.
  bool attempt(const std::function<void()>& call, std::string_view outcome) {
    std::string reason = "an unknown exception";
    try {
      call();
      return true;
    } catch (const std::exception& error) {
      reason = without_label(error.what());
    } catch (...) {  // NOLINT(*-empty-catch): the reason says so.
    }
    if (warned.insert(outcome).second)
      warn(fmt::format("the {} tracker {}: {}", name, outcome, reason));
    return false;
  }

  std::string name;
  std::shared_ptr<Tracker> tracker;
  Seconds patience{};
  bool needs_flush = false;
  std::set<std::string_view> warned;
  std::atomic<Clock::time_point> last_progress = Clock::now();
  std::mutex mutex;
  std::condition_variable changed;
  std::vector<Message> messages;
  size_t bytes = 0;
  int64_t asked = 0;
  int64_t served = 0;
  bool is_closed = false;
  OneTimeWarning about_waiting;
  OneTimeWarning about_giving_up;
};

TrackerThread::TrackerThread(std::string name, std::shared_ptr<Tracker> tracker, Seconds patience)
    : worker_(std::make_shared<Worker>()) {
  worker_->name = std::move(name);
  worker_->tracker = std::move(tracker);
  worker_->patience = patience;
  thread_ = std::thread(&Worker::serve, worker_);
}

TrackerThread::~TrackerThread() {
  std::unique_lock lock(worker_->mutex);
  worker_->is_closed = true;
  const bool is_stuck = worker_->served < worker_->asked;
  lock.unlock();
  worker_->changed.notify_all();
  is_stuck ? thread_.detach() : thread_.join();
}

void TrackerThread::post(Message message) {
  constexpr size_t most_bytes = size_t{1} << 30;
  std::unique_lock lock(worker_->mutex);
  if (const auto* record = std::get_if<LogRecord>(&message)) {
    if (worker_->bytes > most_bytes) {
      lock.unlock();
      wake();
      if (!wait()) return;
      lock.lock();
    }
    worker_->bytes += bytes_held_by(*record);
  }
  worker_->messages.push_back(std::move(message));
}

void TrackerThread::wake() {
  const std::scoped_lock lock(worker_->mutex);
  // A tracker that is still stuck in an earlier request gets no new patience.
  if (worker_->served == worker_->asked) worker_->last_progress = Worker::Clock::now();
  ++worker_->asked;
  worker_->changed.notify_all();
}

bool TrackerThread::wait() {
  Worker& worker = *worker_;
  const auto start = Worker::Clock::now();
  std::unique_lock lock(worker.mutex);
  while (worker.served != worker.asked) {
    const auto now = Worker::Clock::now();
    if (now - worker.last_progress.load() > worker.patience) {
      worker.about_giving_up(
          fmt::format("the {} tracker has been stuck for {} s, so it may lack the last values",
                      worker.name, worker.patience.count()));
      return false;
    }
    if (now - start > std::chrono::seconds(15))
      worker.about_waiting(fmt::format("waiting for the {} tracker to catch up", worker.name));
    worker.changed.wait_for(lock, std::chrono::milliseconds(100));
  }
  return true;
}

}  // namespace accel::detail
