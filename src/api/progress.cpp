// The progress bar and the logger. They get their rank from the Accelerator, or else the launcher.
#include <accel/progress.hpp>

#include "api/runtime.hpp"
#include "base/console.hpp"
#include "base/text.hpp"
#include "state/discovery.hpp"
#include "tracking/progress_line.hpp"

namespace accel {
namespace {

struct LoggingRank {
  int rank = 0;
  int ranks = 1;
  LogLevel level{};
};

LoggingRank find_logging_rank() {
  if (const detail::Runtime* runtime = detail::live_runtime()) {
    const AcceleratorState& state = runtime->job.state;
    return {state.process_index, state.num_processes, runtime->settings.tracking.log_level};
  }
  const auto environment = detail::read_environment();
  const auto launch = detail::discover_launch(environment);
  return {launch.rank, launch.ranks, detail::resolve_log_level(environment)};
}

}  // namespace

class ProgressBar::Display {
 public:
  explicit Display(ProgressBarOptions options) : progress_{.options = std::move(options)} {
    progress_.done = shown_done_ = sampled_done_ = progress_.options.initial;
    if (in_terminal_) show();
  }

  void update(int64_t count) {
    progress_.done += count;
    progress_.seconds = detail::Seconds(std::chrono::steady_clock::now() - start_).count();
    const bool is_first = shown_done_ == progress_.options.initial;
    const double quiet = progress_.seconds - shown_at_;
    sample_rate(is_first);
    const bool is_due =
        in_terminal_ ? quiet >= 0.1 : quiet >= 30 || tenth(progress_.done) > tenth(shown_done_);
    if (is_first || is_due) show();
  }

  void set_postfix(std::string text) { progress_.postfix = std::move(text); }

  void close() {
    if (in_terminal_) detail::show_status("");
    if (!in_terminal_ && shown_done_ == progress_.done) return;
    detail::write_line(stderr, progress_line(progress_, detail::terminal_columns()));
  }

 private:
  [[nodiscard]] int64_t tenth(int64_t done) const {
    const int64_t total = progress_.options.total.value_or(0);
    return total > 0 ? std::min(done, total) * 10 / total : 0;
  }

  // Recent work counts most, so that a slow first step is soon forgotten.
  void sample_rate(bool is_first) {
    if (!is_first && progress_.seconds - sampled_at_ < 0.1) return;
    constexpr double memory = 0.8;
    recent_done_ =
        (memory * recent_done_) +
        static_cast<double>(progress_.done - std::exchange(sampled_done_, progress_.done));
    recent_seconds_ = (memory * recent_seconds_) + progress_.seconds -
                      std::exchange(sampled_at_, progress_.seconds);
    if (recent_seconds_ > 0) progress_.rate = recent_done_ / recent_seconds_;
  }

  void show() {
    shown_at_ = progress_.seconds;
    shown_done_ = progress_.done;
    std::string line = progress_line(progress_, detail::terminal_columns());
    in_terminal_ ? detail::show_status(std::move(line)) : detail::write_line(stderr, line);
  }

  detail::Progress progress_;
  bool in_terminal_ = detail::terminal_columns() > 0;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  double shown_at_ = 0;
  int64_t shown_done_ = 0;
  double sampled_at_ = 0;
  int64_t sampled_done_ = 0;
  double recent_seconds_ = 0;
  double recent_done_ = 0;
};

ProgressBar::ProgressBar(ProgressBarOptions options) {
  if (options.total.value_or(0) < 0 || options.initial < 0) {
    detail::fail("a ProgressBar's total and initial count must be 0 or more");
  }
  if (find_logging_rank().rank == 0) display_ = std::make_unique<Display>(std::move(options));
}

// NOLINTNEXTLINE(*-exception-escape): only for lack of memory for one line.
ProgressBar::~ProgressBar() {
  if (display_) display_->close();
}

void ProgressBar::update(int64_t count) {
  if (count < 0) detail::fail("a ProgressBar cannot go back, but update() was given {}", count);
  if (display_) display_->update(count);
}

void ProgressBar::set_postfix(std::string text) {
  if (display_) display_->set_postfix(std::move(text));
}

void detail::write_log_line(const std::string& name, const LoggerOptions& options, LogLevel level,
                            const std::string& text) {
  const LoggingRank own = find_logging_rank();
  if (level < options.log_level.value_or(own.level)) return;
  if (own.rank > 0 && options.main_process_only && !options.in_order) return;
  constexpr std::array levels{"DEBUG", "INFO", "WARNING", "ERROR"};
  const std::string line = fmt::format(
      "{} {} {}{}: {}", local_time("%Y-%m-%d %H:%M:%S"), levels.at(static_cast<size_t>(level)),
      name, own.ranks > 1 ? fmt::format(" (rank {})", own.rank) : "", text);
  if (!options.in_order || own.ranks == 1) return write_line(stderr, line);

  // Lines that ranks wrote in turn could still overtake each other on their way to the launcher.
  const Runtime* runtime = live_runtime();
  if (runtime == nullptr) fail("a Logger with in_order needs an Accelerator");
  runtime->job.world->require_same("a Logger's line with in_order");
  for (const std::string& each : runtime->job.world->all_gather_bytes(line)) {
    if (own.rank == 0) write_line(stderr, each);
  }
}

}  // namespace accel
