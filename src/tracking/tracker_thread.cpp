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

  void deliver(const std::vector<TrackerThread::Message>& messages) {
    for (const auto& message : messages) {
      if (const auto* run = std::get_if<TrackerRun>(&message)) {
        attempt([&] { tracker_->start(*run); }, "could not start");
      } else if (const auto* record = std::get_if<LogRecord>(&message)) {
        attempt([&] { tracker_->log(*record); }, "lost a record");
      } else {
        finish(std::get<RunStatus>(message));
      }
      needs_flush_ = !std::holds_alternative<RunStatus>(message);
    }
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

class TrackerThread::Mailbox {
 public:
  // Waking up once a second, and not for each record, leaves the cores to training.
  void serve(Courier& courier) {
    sigset_t all;  // The program's signals are for its own threads.
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    std::unique_lock lock(mutex);
    while (!is_closed) {
      changed.wait_for(lock, std::chrono::seconds(1), [&] { return is_closed || asked > served; });
      if (is_closed) return;
      const int64_t round = asked;
      auto taken = std::exchange(messages, {});
      bytes = 0;
      lock.unlock();
      courier.deliver(std::exchange(taken, {}));
      lock.lock();
      served = round;
      changed.notify_all();
    }
  }

  std::string name;
  std::mutex mutex;
  std::condition_variable changed;
  std::vector<Message> messages;
  size_t bytes = 0;
  int64_t asked = 0;
  int64_t served = 0;
  bool is_closed = false;
  OneTimeWarning about_overflow;
};

TrackerThread::TrackerThread(std::string name, std::shared_ptr<Tracker> tracker)
    : mailbox_(std::make_shared<Mailbox>()) {
  mailbox_->name = name;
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

const std::string& TrackerThread::name() const { return mailbox_->name; }

void TrackerThread::post(Message message) {
  constexpr size_t most_bytes = size_t{1} << 30;
  const std::scoped_lock lock(mailbox_->mutex);
  if (const auto* record = std::get_if<LogRecord>(&message)) {
    if (mailbox_->bytes > most_bytes) {
      return mailbox_->about_overflow(
          fmt::format("the {} tracker is 1 GiB behind, so records are dropped", name()));
    }
    mailbox_->bytes += bytes_held_by(*record);
  }
  mailbox_->messages.push_back(std::move(message));
}

void TrackerThread::hurry() {
  const std::scoped_lock lock(mailbox_->mutex);
  ++mailbox_->asked;
  mailbox_->changed.notify_all();
}

bool TrackerThread::wait(Deadline deadline) {
  std::unique_lock lock(mailbox_->mutex);
  return mailbox_->changed.wait_until(lock, deadline,
                                      [&] { return mailbox_->served == mailbox_->asked; });
}

}  // namespace accel::detail
