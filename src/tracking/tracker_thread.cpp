#include "tracking/tracker_thread.hpp"

#include <pthread.h>

#include <condition_variable>
#include <csignal>
#include <functional>
#include <mutex>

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

// Makes a tracker's calls, and warns once of each stretch of failures.
class Courier {
 public:
  Courier(std::string name, std::shared_ptr<Tracker> tracker)
      : name_(std::move(name)), tracker_(std::move(tracker)) {}

  void deliver(const TrackerThread::Message& message) {
    if (const auto* run = std::get_if<TrackerRun>(&message)) {
      flush();
      attempt([&] { tracker_->start(*run); }, "could not start");
    } else if (const auto* record = std::get_if<LogRecord>(&message)) {
      attempt([&] { tracker_->log(*record); }, "lost a record");
    } else {
      finish(std::get<RunStatus>(message));
    }
    needs_flush_ = !std::holds_alternative<RunStatus>(message);
  }

  void flush() {
    if (!needs_flush_) return;
    needs_flush_ = !attempt([&] { tracker_->flush(); }, "will try again");
    if (!needs_flush_ && std::erase(warned_, "will try again") > 0)
      warn(fmt::format("the {} tracker has caught up", name_));
  }

 private:
  void finish(RunStatus status) {
    attempt([&] { tracker_->flush(); }, "ends with values that it could not store");
    attempt([&] { tracker_->finish(status); }, "could not finish");
  }

  bool attempt(const std::function<void()>& call, std::string_view outcome) {
    std::string reason = "an unknown exception";
    try {
      call();
      return true;
    } catch (const std::exception& error) {
      reason = without_label(error.what());
    } catch (...) {  // NOLINT(*-empty-catch): the reason says so.
    }
    if (std::ranges::count(warned_, outcome) > 0) return false;
    warned_.push_back(outcome);
    warn(fmt::format("the {} tracker {}: {}", name_, outcome, reason));
    return false;
  }

  std::string name_;
  std::shared_ptr<Tracker> tracker_;
  bool needs_flush_ = false;
  std::vector<std::string_view> warned_;
};

}  // namespace

void block_signals_on_this_thread() {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
}

class TrackerThread::Mailbox {
 public:
  using Clock = std::chrono::steady_clock;

  // Waking up once a second, and not for each record, leaves the cores to training.
  void serve(Courier& courier) {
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
        courier.deliver(message);
        last_progress = Clock::now();
      }
      courier.flush();
      last_progress = Clock::now();
      lock.lock();
      served = round;
      changed.notify_all();
    }
  }

  std::string name;
  Seconds patience{};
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
    : mailbox_(std::make_shared<Mailbox>()) {
  mailbox_->name = name;
  mailbox_->patience = patience;
  thread_ = std::thread(
      [mailbox = mailbox_, courier = Courier(std::move(name), std::move(tracker))]() mutable {
        mailbox->serve(courier);
      });
}

TrackerThread::~TrackerThread() {
  std::unique_lock lock(mailbox_->mutex);
  mailbox_->is_closed = true;
  const bool is_stuck = mailbox_->served < mailbox_->asked;
  lock.unlock();
  mailbox_->changed.notify_all();
  is_stuck ? thread_.detach() : thread_.join();
}

void TrackerThread::post(Message message) {
  constexpr size_t most_bytes = size_t{1} << 30;
  std::unique_lock lock(mailbox_->mutex);
  if (const auto* record = std::get_if<LogRecord>(&message)) {
    if (mailbox_->bytes > most_bytes) {
      lock.unlock();
      hurry();
      if (!wait()) return;
      lock.lock();
    }
    mailbox_->bytes += bytes_held_by(*record);
  }
  mailbox_->messages.push_back(std::move(message));
}

void TrackerThread::hurry() {
  const std::scoped_lock lock(mailbox_->mutex);
  // A tracker that is still stuck in an earlier request gets no new patience.
  if (mailbox_->served == mailbox_->asked) mailbox_->last_progress = Mailbox::Clock::now();
  ++mailbox_->asked;
  mailbox_->changed.notify_all();
}

bool TrackerThread::wait() {
  Mailbox& mailbox = *mailbox_;
  const auto start = Mailbox::Clock::now();
  std::unique_lock lock(mailbox.mutex);
  while (mailbox.served != mailbox.asked) {
    const auto now = Mailbox::Clock::now();
    if (now - mailbox.last_progress.load() > mailbox.patience) {
      mailbox.about_giving_up(
          fmt::format("the {} tracker has been stuck for {} s, so it may lack the last values",
                      mailbox.name, mailbox.patience.count()));
      return false;
    }
    if (now - start > std::chrono::seconds(15))
      mailbox.about_waiting(fmt::format("waiting for the {} tracker to catch up", mailbox.name));
    mailbox.changed.wait_for(lock, std::chrono::milliseconds(100));
  }
  return true;
}

}  // namespace accel::detail
