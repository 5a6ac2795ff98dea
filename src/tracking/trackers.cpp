#include "tracking/trackers.hpp"

#include <c10/util/ScopeExit.h>
#include <c10/util/Type.h>

#include <random>

#include "base/text.hpp"
#include "tracking/built_in.hpp"
#include "tracking/log_file.hpp"
#include "tracking/values.hpp"

namespace accel::detail {
namespace {

TrackerThread::Deadline patience_for_trackers() {
  return std::chrono::steady_clock::now() + std::chrono::seconds(10);
}

}  // namespace

Trackers::Trackers(TrackingSettings settings, bool is_main_process)
    : settings_(std::move(settings)),
      logging_dir_(std::filesystem::absolute(settings_.logging_dir).lexically_normal()),
      is_main_process_(is_main_process) {}

Trackers::~Trackers() {
  try {
    close(std::uncaught_exceptions() > 0 ? RunStatus::Failed : RunStatus::Finished);
  } catch (const std::exception& error) {
    warn(without_label(error.what()));
  }
}

void Trackers::open(const std::string& project_name, const LogValues& config,
                    const InitTrackersOptions& options) {
  if (is_open_) fail("init_trackers() was called twice. Call end_training() between two runs.");
  if (project_name.empty()) fail("init_trackers() needs a project_name");
  if (std::ranges::count(options.trackers, nullptr) > 0)
    fail("init_trackers() was given a null tracker");
  for (const auto& [name, value] : config) {
    if (value.get_if<double>() != nullptr || value.get_if<std::string>() != nullptr) continue;
    fail("the hyperparameter {} must be a number or a text", printable(name));
  }
  run_ = {.project_name = as_utf8(project_name),
          .run_name = as_utf8(options.run_name),
          .config = for_trackers(config)};
  auto undo = c10::make_scope_exit([&] {
    of_files_.clear();
    threads_.clear();
  });
  for (const LoggerType type : is_main_process_ ? settings_.log_with : std::vector<LoggerType>()) {
    if (type == LoggerType::MLFLOW) {
      threads_.emplace_back("MLflow", make_mlflow_tracker(read_environment()));
      continue;
    }
    require_writable(logging_dir_ / as_file_name(run_.project_name));
    of_files_.push_back(
        type == LoggerType::JSONL
            ? &threads_.emplace_back("JSON Lines", make_jsonl_tracker(logging_dir_))
            : &threads_.emplace_back("TensorBoard", make_tensorboard_tracker(logging_dir_)));
  }
  for (const auto& tracker : options.trackers) {
    const Tracker& own = *tracker;
    if (is_main_process_) threads_.emplace_back(c10::demangle(typeid(own).name()), tracker);
  }
  undo.release();
  is_open_ = true;
}

void Trackers::post(const TrackerThread::Message& message) {
  for (TrackerThread& thread : threads_) thread.post(message);
}

void Trackers::start_run(int64_t first_step) {
  if (std::exchange(has_started_, true)) return;
  // A run that the program names is another than that of the checkpoint which it starts from.
  if (!run_.run_name.empty() && run_.run_name != position_.name)
    position_ = {.name = run_.run_name};
  if (position_.name.empty()) {
    position_.name =
        fmt::format("{}_{:04x}", local_time("%Y-%m-%d_%H-%M-%S"), std::random_device()() & 0xffffU);
  }
  TrackerRun run = run_;
  run.run_name = as_utf8(position_.name);
  // A program that logs after it saves has got a step further than its checkpoint says.
  if (position_.last_step) run.resumed_after = std::max(*position_.last_step, first_step - 1);
  post(run);
}

void Trackers::log(const LogValues& values, int64_t step) {
  if (!is_open_) fail("log() needs trackers. Call init_trackers() first.");
  if (step < 0) fail("log() was given the step {}, but steps count from 0", step);
  if (!is_main_process_) return;
  const Seconds now = std::chrono::system_clock::now().time_since_epoch();
  const LogRecord record{.values = for_trackers(values), .step = step, .time = now.count()};
  start_run(step);
  post(record);
  position_.last_step = std::max(step, position_.last_step.value_or(0));
}

void Trackers::close(RunStatus status) {
  if (!std::exchange(is_open_, false)) return;
  start_run(0);
  post(status);
  for (TrackerThread& thread : threads_) thread.hurry();
  const auto deadline = patience_for_trackers();
  for (TrackerThread& thread : threads_) {
    if (thread.wait(deadline)) continue;
    warn(fmt::format("the {} tracker did not finish in 10 s, so it may lack the last values",
                     thread.name()));
  }
  of_files_.clear();
  threads_.clear();
  has_started_ = false;
  // A save that follows still names this run, but a next one is new.
  ended_ = std::exchange(position_, {});
}

RunPosition Trackers::position() {
  for (TrackerThread& thread : threads_) thread.hurry();
  const auto deadline = patience_for_trackers();
  for (TrackerThread* thread : of_files_) thread->wait(deadline);
  return is_open_ || !position_.name.empty() ? position_ : ended_;
}

void Trackers::move_to(const RunPosition& position) {
  if (position.name.empty()) return;
  if (std::exchange(has_started_, false)) post(RunStatus::Finished);
  position_ = position;
}

}  // namespace accel::detail
