#include "tracking/mlflow_sender.hpp"

#include <cmath>

#include "tracking/tracker_thread.hpp"
#include "tracking/values.hpp"

namespace accel::detail {
namespace {

constexpr Seconds endless_patience{std::numeric_limits<double>::infinity()};

}  // namespace

MlflowSender::MlflowSender(MlflowSettings settings)
    : settings_(std::move(settings)),
      api_(settings_.server, [this] { return patience_left() <= Seconds(0); }),
      thread_([this] { serve(); }) {}

MlflowSender::~MlflowSender() { stop_thread(Seconds(0)); }

std::string MlflowSender::server_fingerprint() const {
  std::string identity = settings_.server.url;
  for (const std::string& header : settings_.server.headers) identity += '\n' + header;
  return hex_hash(identity);
}

void MlflowSender::add(const std::shared_ptr<MlflowOutbox>& outbox) {
  const Path folder = outbox->path().parent_path();
  const std::scoped_lock lock(mutex_);
  for (const Path& path : MlflowOutbox::files_in(folder)) {
    if (auto earlier = MlflowOutbox::left_behind(path)) added_.push_back({std::move(earlier)});
  }
  added_.push_back({outbox});
  if (std::exchange(has_looked_for_others_, true)) return;
  std::error_code ignored;
  for (const auto& run : std::filesystem::directory_iterator(folder.parent_path(), ignored)) {
    if (run.path() == folder) continue;
    for (Path& path : MlflowOutbox::files_in(run.path())) others_.push_back(std::move(path));
  }
}

void MlflowSender::serve() {
  block_signals_on_this_thread();
  bool has_warned = false;
  std::unique_lock lock(mutex_);
  for (Seconds pause(1); !stopping_.wait_for(lock, pause, [&] { return patience_.has_value(); });) {
    lock.unlock();
    const auto failure = send_own();
    if (std::exchange(has_warned, failure.has_value()) != failure.has_value()) {
      warn(failure ? "the MLflow tracker will try again: " + failure->reason
                   : "the MLflow tracker has caught up");
    }
    if (failure) {
      pause = std::max(Seconds(1), pause_after(*failure));
    } else {
      pause = Seconds(send_some_of_others() ? 0 : 1);
    }
    lock.lock();
  }
}

void MlflowSender::stop_thread(Seconds patience) {
  {
    const std::scoped_lock lock(mutex_);
    patience_ = patience;
    last_progress_ = Clock::now();
  }
  stopping_.notify_all();
  if (thread_.joinable()) thread_.join();
}

Seconds MlflowSender::patience_left() {
  const std::scoped_lock lock(mutex_);
  return patience_ ? *patience_ - Seconds(Clock::now() - last_progress_) : endless_patience;
}

// As urllib3, which MLflow's client uses: the first retry comes at once.
Seconds MlflowSender::pause_after(const Failure& failure) const {
  constexpr double longest = 120;
  if (failure.retry_after > Seconds(0)) return std::min(failure.retry_after, Seconds(longest));
  if (failures_in_a_row_ <= 1) return Seconds(0);
  const auto doublings = static_cast<int>(std::min<int64_t>(failures_in_a_row_ - 1, 16));
  return Seconds(std::min(longest, std::ldexp(settings_.backoff_factor, doublings)));
}

std::optional<MlflowSender::Failure> MlflowSender::deliver(Delivery& delivery,
                                                           int64_t most_requests) try {
  MlflowOutbox& outbox = *delivery.outbox;
  if (!delivery.run) {
    delivery.run = std::make_unique<MlflowRun>(api_, outbox.header(),
                                               outbox.path().parent_path() / "mlflow_rejected");
  }
  if (!outbox.was_left_behind()) delivery.run->reopen();
  for (int64_t requests = 0; requests < most_requests;) {
    if (delivery.run->send_some()) {
      ++requests;
      failures_in_a_row_ = 0;
      const std::scoped_lock lock(mutex_);
      last_progress_ = Clock::now();
      continue;
    }
    const auto entries = outbox.take();
    for (const auto& entry : entries) delivery.run->queue(entry);
    if (!entries.empty()) continue;
    delivery.is_done = outbox.remove_if_done();
    break;
  }
  return std::nullopt;
} catch (const Refused& error) {
  return Failure{.reason = std::string(without_label(error.what())), .is_transient = false};
} catch (const Unavailable& error) {
  return Failure{.reason = std::string(without_label(error.what())),
                 .retry_after = Seconds(error.retry_after)};
} catch (const std::exception& error) {
  return Failure{.reason = std::string(without_label(error.what()))};
}

std::optional<MlflowSender::Failure> MlflowSender::send_own() {
  {
    const std::scoped_lock lock(mutex_);
    own_.splice(own_.end(), added_);
  }
  std::optional<Failure> last_failure;
  for (Delivery& delivery : own_) {
    auto failure = deliver(delivery, std::numeric_limits<int64_t>::max());
    if (!failure) continue;
    last_failure = failure;
    // An earlier job may have named a run that is gone, which must not hold back this job.
    if (failure->is_transient || !delivery.outbox->was_left_behind()) break;
  }
  own_.remove_if([](const Delivery& delivery) { return delivery.is_done; });
  if (last_failure) ++failures_in_a_row_;
  return last_failure;
}

bool MlflowSender::send_some_of_others() try {
  if (!other_) {
    std::unique_lock lock(mutex_);
    if (others_.empty()) return false;
    const Path path = others_.front();
    others_.pop_front();
    lock.unlock();
    auto outbox = MlflowOutbox::left_behind(path);
    if (!outbox || outbox->header().value("server", "") != server_fingerprint()) return true;
    other_ = std::make_unique<Delivery>(Delivery{std::move(outbox)});
  }
  constexpr int64_t requests_per_turn = 10;
  const auto failure = deliver(*other_, requests_per_turn);
  if (failure) {
    warn(fmt::format("MLflow has yet to get {}: {}", shown(other_->outbox->path()),
                     failure->reason));
  }
  if (failure || other_->is_done) other_.reset();
  return !failure || !failure->is_transient;
} catch (const std::exception& error) {
  warn(fmt::format("MLflow has yet to get an earlier run: {}", without_label(error.what())));
  return true;
}

void MlflowSender::drain(RunStatus status) {
  // The client's own seven retries take four minutes, and nothing is lost by giving up sooner. A
  // failing program has yet to print its error.
  constexpr int64_t default_retries = 7;
  const Seconds patience = settings_.max_retries ? endless_patience : Seconds(30);
  stop_thread(status == RunStatus::Failed ? Seconds(5) : patience);
  failures_in_a_row_ = 0;
  auto failure = send_own();
  while (failure && failure->is_transient && pause_after(*failure) < patience_left() &&
         failures_in_a_row_ <= settings_.max_retries.value_or(default_retries)) {
    std::this_thread::sleep_for(pause_after(*failure));
    failure = send_own();
  }
  for (bool has_more = !failure && status == RunStatus::Finished; has_more;)
    has_more = send_some_of_others();
  other_.reset();
  for (const Delivery& delivery : std::exchange(own_, {})) {
    if (!failure) break;
    const std::string disk_error = delivery.outbox->save();
    warn(
        fmt::format("MLflow lacks the last values: {}\n{}", failure->reason,
                    disk_error.empty()
                        ? fmt::format("They are kept in {}, and the project's next job sends them.",
                                      delivery.outbox->path().string())
                        : "They are lost: " + disk_error));
  }
}

}  // namespace accel::detail
