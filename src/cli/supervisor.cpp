#include "cli/supervisor.hpp"

#include <poll.h>
#include <unistd.h>

#include <climits>

#include "base/report.hpp"
#include "base/roll_call.hpp"
#include "cli/failure_mark.hpp"
#include "cli/noise_filter.hpp"
#include "cli/parent.hpp"

namespace accel::detail {
namespace {

using Clock = std::chrono::steady_clock;

// mpirun has its own session, so it does not read the terminal. Typed lines go through this pipe.
void relay_terminal(File& pipe) {
  pollfd terminal{STDIN_FILENO, POLLIN, 0};
  pollfd room{pipe.get(), POLLOUT, 0};
  if (pipe.get() < 0 || tcgetpgrp(STDIN_FILENO) != getpgrp()) return;
  if (poll(&terminal, 1, 0) <= 0 || poll(&room, 1, 0) <= 0) return;
  std::string line(PIPE_BUF, '\0');
  line.resize(std::max<ssize_t>(0, read(STDIN_FILENO, line.data(), line.size())));
  if (line.empty() || !write_all(pipe.get(), line)) pipe = File();
}

// Shows the job's standard error, and learns from it that a rank has failed.
class JobErrors {
 public:
  explicit JobErrors(const Environment& environment) {
    const auto token = environment.find(failure_token_variable);
    if (token != environment.end()) marks_.emplace(token->second);
  }

  void show(std::string_view text) {
    const std::string unmarked = marks_ ? marks_->pass(text) : std::string(text);
    // mpirun notices such a rank too, if the others were quicker, but offers three guesses.
    if (unmarked.find("has exited due to process") != std::string::npos) name_deserter();
    if (!unmarked.empty()) write_all(STDERR_FILENO, filter_.pass(unmarked));
    if (text.empty()) write_all(STDERR_FILENO, filter_.pass({}));
    last_output_ = Clock::now();
    if (!failed_at_ && marks_ && marks_->exit_code()) failed_at_ = last_output_;
    if (!deserted_at_ && find_deserter()) deserted_at_ = last_output_;
  }
  void flush_if_quiet() {
    if (Clock::now() - last_output_ > Seconds(1)) show({});
  }
  /// The exit code of a rank that failed long enough ago for mpirun to have ended the job.
  [[nodiscard]] std::optional<int> overdue_failure() const {
    if (!marks_ || !failed_at_ || Clock::now() - *failed_at_ < Seconds(5)) return std::nullopt;
    return marks_->exit_code();
  }

  /// Whether a rank has ended without connecting, while others have been trying to for a while.
  [[nodiscard]] bool is_deserted() const {
    return deserted_at_ && Clock::now() - *deserted_at_ > Seconds(3) && find_deserter();
  }
  void name_deserter() {
    const auto rank = find_deserter();
    if (!rank || std::exchange(has_named_deserter_, true)) return;
    write_all(STDERR_FILENO, fmt::format("accel: {} ended before it created an Accelerator, and "
                                         "the other ranks wait for it. Create it on all ranks.\n",
                                         *rank));
  }

 private:
  [[nodiscard]] std::optional<std::string> find_deserter() const {
    if (!marks_) return std::nullopt;
    const auto& notes = marks_->notes();
    const auto ended =
        std::ranges::find_if(notes, [](const auto& note) { return note.starts_with("rank"); });
    const bool others_wait = std::ranges::count(notes, is_connecting) > 0 &&
                             std::ranges::count(notes, has_connected) == 0;
    return others_wait && ended != notes.end() ? std::optional(*ended) : std::nullopt;
  }

  std::optional<FailureMarkReader> marks_;
  std::optional<Clock::time_point> deserted_at_;
  bool has_named_deserter_ = false;
  NoiseFilter filter_;
  Clock::time_point last_output_ = Clock::now();
  std::optional<Clock::time_point> failed_at_;
};

// Returns the exit code of a job that will not end by itself.
std::optional<int> announce_stuck_job(JobErrors& errors, const Placement& placement) {
  if (errors.is_deserted()) {
    errors.name_deserter();
    return 1;
  }
  if (placement.starter != Starter::Mpirun || placement.machines == 1) return std::nullopt;
  const auto code = errors.overdue_failure();
  if (code)
    warn(
        "mpirun has not ended the failed job, perhaps since a host is cut off, and is being "
        "killed");
  return code;
}

// Takes a job through ever harder ways to end it.
class Shutdown {
 public:
  Shutdown(const Parent& job, Seconds grace) : job_(job), patience_(grace) {}

  void escalate() {
    if (stage_ == 1) warn("the ranks have not ended, and are being killed");
    constexpr std::array signals{stop_request, SIGTERM, SIGKILL};
    job_.signal_children(signals.at(std::min(stage_, signals.size() - 1)));
    if (stage_++ > 0) patience_ = Seconds(5);
    since_ = Clock::now();
  }
  void escalate_if_late() {
    if (stage_ > 0 && Clock::now() - since_ > patience_) escalate();
  }
  [[nodiscard]] bool has_begun() const { return stage_ > 0; }
  [[nodiscard]] bool was_forced() const { return stage_ > 1; }

 private:
  const Parent& job_;
  Seconds patience_;
  size_t stage_ = 0;
  Clock::time_point since_;
};

}  // namespace

Ending supervise(Command command, const Placement& placement, Seconds grace) {
  const bool shares_terminal = placement.starter == Starter::None;

  Pipe input;
  Pipe errors;
  if (!shares_terminal) {
    // Signals for this process's group must not reach mpirun, which would allow no grace.
    command.own_session = true;
    command.streams = {isatty(STDIN_FILENO) != 0 ? input.reader.get() : -1, -1,
                       errors.writer.get()};
  }
  Parent parent({command});
  errors.writer = File();
  if (command.streams[0] < 0) input.writer = File();
  JobErrors shown(command.environment);
  parent.read_from(std::move(errors.reader), [&](std::string_view text) { shown.show(text); });

  Shutdown shutdown(parent, grace);
  int cause = 0;
  bool was_warned = false;
  for (;;) {
    const auto signal = parent.wait();
    if (const auto status = parent.status()) {
      const int code = exit_code_of(*status);
      return {.exit_code = cause != 0 && (code != 0 || shutdown.was_forced()) ? 128 + cause : code,
              .was_asked_for = was_warned};
    }
    shown.flush_if_quiet();
    if (const auto code = announce_stuck_job(shown, placement))
      return {.exit_code = *code, .was_asked_for = was_warned};
    relay_terminal(input.writer);
    shutdown.escalate_if_late();
    if (!signal) continue;
    const auto number = static_cast<int>(signal->ssi_signo);
    was_warned = true;
    // A single rank shares the terminal, so it has had Ctrl-C itself, and may be a debugger.
    const bool typed = signal->ssi_code == SI_KERNEL && number != SIGHUP;
    if (number == SIGUSR1) {
      parent.signal_children(number);
    } else if ((!shares_terminal || !typed) && (!shutdown.has_begun() || number == SIGINT)) {
      // Only a repeated Ctrl-C is impatience: `timeout`, for one, sends SIGTERM twice.
      cause = number;
      shutdown.escalate();
    }
  }
}

}  // namespace accel::detail
