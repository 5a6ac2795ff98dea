#include "tracking/trackers.hpp"

#include <c10/util/Type.h>

#include <random>

#include "base/text.hpp"
#include "tracking/log_file.hpp"
#include "tracking/process_end.hpp"
#include "tracking/values.hpp"
#include "training/training_step.hpp"

namespace accel::detail {
namespace {

// accel's own trackers only write files, which may take long but rarely hangs.
constexpr Seconds patience_for_files{600};
constexpr Seconds patience_for_user_trackers{10};

}  // namespace

void Trackers::Opened::add_built_in(std::string name, std::shared_ptr<BuiltInTracker> tracker) {
  built_in.push_back(tracker);
  built_in_threads.emplace_back(std::move(name), std::move(tracker), patience_for_files);
}

void Trackers::Opened::post(const TrackerThread::Message& message) {
  for (TrackerThread& thread : built_in_threads) thread.post(message);
  for (TrackerThread& thread : user_threads) thread.post(message);
}

bool Trackers::Opened::write_now() {
  for (TrackerThread& thread : built_in_threads) thread.wake();
  for (TrackerThread& thread : user_threads) thread.wake();
  bool is_written = true;
  for (TrackerThread& thread : built_in_threads) is_written &= thread.wait();
  return is_written;
}

RunStatus Trackers::Opened::status() const {
  const std::exception_ptr handled = std::current_exception();
  const bool has_failed =
      std::uncaught_exceptions() > thrown_before || (handled && handled != handled_before);
  return has_failed ? RunStatus::Failed : RunStatus::Finished;
}

Trackers::Trackers(TrackingSettings settings, bool is_main_process)
    : settings_(std::move(settings)),
      logging_dir_(std::filesystem::absolute(settings_.logging_dir).lexically_normal()),
      is_main_process_(is_main_process) {}

// A program that catches an exception and returns 1 gets here when the exception is gone.
Trackers::~Trackers() {
  // A child of fork() has none of the threads, and the run is its parent's.
  if (opened_ && opened_->process != getpid()) std::ignore = opened_.release();
  try {
    if (opened_) on_process_end(close(opened_->status()));
  } catch (const std::exception& error) {
    warn(without_label(error.what()));
  }
}

void Trackers::open(const std::string& project_name, const LogValues& config,
                    const InitTrackersOptions& options, const TrainingStep& training) {
  const std::scoped_lock lock(mutex_);
  if (opened_) fail("init_trackers() was called twice. Call end_training() between two runs.");
  if (project_name.empty()) fail("init_trackers() needs a project_name");
  if (std::ranges::count(options.trackers, nullptr) > 0)
    fail("init_trackers() was given a null tracker");
  for (const auto& [name, value] : config) {
    if (value.get_if<double>() != nullptr || value.get_if<std::string>() != nullptr) continue;
    fail("the hyperparameter {} must be a number or a text", printable(name));
  }
  auto opened = std::make_unique<Opened>();
  opened->run = {.project_name = as_utf8(project_name),
                 .run_name = as_utf8(options.run_name),
                 .config = copy_for_trackers(config)};
  opened->training = &training;
  opened->windows_at_load = training.own_windows();
  for (const LoggerType type : is_main_process_ ? settings_.log_with : std::vector<LoggerType>()) {
    if (type == LoggerType::MLFLOW) {
      opened->add_built_in("MLflow", make_mlflow_tracker(logging_dir_));
      continue;
    }
    require_writable(logging_dir_ / as_file_name(opened->run.project_name));
    if (type == LoggerType::JSONL) {
      opened->add_built_in("JSON Lines", make_jsonl_tracker(logging_dir_));
    } else {
      opened->add_built_in("TensorBoard", make_tensorboard_tracker(logging_dir_));
    }
  }
  for (const auto& tracker : options.trackers) {
    const Tracker& own = *tracker;
    if (!is_main_process_) break;
    opened->user_threads.emplace_back(c10::demangle(typeid(own).name()), tracker,
                                      patience_for_user_trackers);
  }
  opened_ = std::move(opened);
  if (is_main_process_) on_process_end([this](RunStatus status) { close(status); });
}

void Trackers::name_run() {
  // A run_name that differs from the checkpoint's starts a new run.
  const std::string& chosen = opened_->run.run_name;
  if (!chosen.empty() && chosen != position_.name) {
    position_ = {.name = chosen};
    may_rewind_ = false;
  }
  if (!position_.name.empty()) return;
  position_.name =
      fmt::format("{}_{:04x}", local_time("%Y-%m-%d_%H-%M-%S"), std::random_device()() & 0xffffU);
}

void Trackers::start_run(Opened& opened, std::optional<int64_t> resumed_after) const {
  if (std::exchange(opened.has_started, true)) return;
  TrackerRun run = opened.run;
  run.run_name = as_utf8(position_.name);
  run.resumed_after = resumed_after;
  run.from_checkpoint = has_loaded_;
  const std::string before = std::exchange(opened.started_name, run.run_name);
  if (!before.empty() && before != run.run_name) {
    for (TrackerThread& thread : opened.built_in_threads) thread.post(RunStatus::Finished);
  }
  opened.post(run);
}

void Trackers::interrupt(Opened& opened) {
  if (!std::exchange(opened.has_started, false)) return;
  for (TrackerThread& thread : opened.user_threads) thread.post(RunStatus::Finished);
}

bool Trackers::has_resumed_training(const Opened& opened, int64_t step) const {
  if (opened.training->own_windows() > opened.windows_at_load) return true;
  // In a program that never calls backward(), only the steps can tell.
  return opened.training->closed_windows() == 0 && step > position_.last_step.value_or(0);
}

void Trackers::log(const LogValues& values, int64_t step) {
  if (step < 0) fail("log() was given the step {}, but steps count from 0", step);
  const TrackerThread::Message record =
      LogRecord{.values = is_main_process_ ? copy_for_trackers(values) : LogValues(),
                .step = step,
                .time = seconds_since_1970()};
  const std::scoped_lock lock(mutex_);
  if (!opened_) fail("log() needs trackers. Call init_trackers() first.");
  if (!is_main_process_) return;
  name_run();
  std::optional<int64_t> resumed_after;
  if (may_rewind_ && has_resumed_training(*opened_, step)) {
    may_rewind_ = false;
    interrupt(*opened_);
    // A program that logs after it saves has got a step further than its checkpoint says.
    resumed_after = std::max(position_.last_step.value_or(0), step - 1);
  }
  start_run(*opened_, resumed_after);
  opened_->post(record);
  position_.last_step = std::max(step, position_.last_step.value_or(0));
}

void Trackers::close() {
  const std::scoped_lock lock(mutex_);
  if (opened_) close(opened_->status());
}

std::function<void(RunStatus)> Trackers::close(RunStatus status) {
  const std::scoped_lock lock(mutex_);
  if (!opened_) return {};
  on_process_end({});
  if (is_main_process_) name_run();
  const std::unique_ptr<Opened> opened = std::move(opened_);
  start_run(*opened, std::nullopt);
  // A save that follows still names this run, but a next one is new.
  ended_ = std::exchange(position_, {});
  has_loaded_ = may_rewind_ = false;

  opened->post(status);
  const bool is_written = opened->write_now();
  for (const auto& tracker : opened->built_in) tracker->drain(status);
  for (TrackerThread& thread : opened->user_threads) thread.wait();

  if (!is_written || opened->built_in.empty() || status == RunStatus::Failed) return {};
  return [trackers = opened->built_in](RunStatus outcome) {
    if (outcome == RunStatus::Finished) return;
    for (const auto& tracker : trackers) tracker->finish(outcome);
    for (const auto& tracker : trackers) tracker->drain(outcome);
  };
}

RunPosition Trackers::position() {
  const std::scoped_lock lock(mutex_);
  if (!opened_) return position_.name.empty() ? ended_ : position_;
  if (is_main_process_) name_run();
  opened_->write_now();
  return position_;
}

void Trackers::move_to(const RunPosition& position) {
  const std::scoped_lock lock(mutex_);
  if (position.name.empty()) return;
  position_ = position;
  has_loaded_ = may_rewind_ = true;
  if (!opened_) return;
  interrupt(*opened_);
  opened_->windows_at_load = opened_->training->own_windows();
}

}  // namespace accel::detail
