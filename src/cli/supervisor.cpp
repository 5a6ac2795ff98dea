#include "cli/supervisor.hpp"

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>

#include "base/report.hpp"
#include "base/roll_call.hpp"
#include "base/variables.hpp"
#include "cli/failure_mark.hpp"
#include "cli/noise_filter.hpp"
#include "cli/standard_input.hpp"

namespace accel::detail {
namespace {

using Clock = std::chrono::steady_clock;

// Shows the job's standard error, and reads the ranks' progress and failures from the marks in it.
class JobErrors {
 public:
  explicit JobErrors(const Environment& environment)
      : marks_(variable_or_empty(environment, failure_token_variable)) {}

  void show(std::string_view text) {
    const std::string unmarked = marks_.pass(text);
    // mpirun may notice first that a rank ended without connecting, but only guesses at why.
    if (unmarked.find("has exited due to process") != std::string::npos) name_early_exit();
    if (!unmarked.empty()) write_all(STDERR_FILENO, filter_.pass(unmarked));
    if (text.empty()) write_all(STDERR_FILENO, filter_.pass({}));
    last_output_ = Clock::now();
    if (!failed_at_ && marks_.exit_code()) failed_at_ = last_output_;
    if (!early_exit_at_ && find_early_exit()) early_exit_at_ = last_output_;
  }
  void flush_if_quiet() {
    if (Clock::now() - last_output_ > Seconds(1)) show({});
  }
  /// How many ranks have given this answer to the roll call.
  [[nodiscard]] int64_t count(std::string_view answer) const {
    return std::ranges::count(marks_.notes(), answer);
  }
  [[nodiscard]] bool has_heard_of_a_rank() const { return failed_at_ || !marks_.notes().empty(); }
  [[nodiscard]] bool has_named_a_cause() const { return failed_at_ || has_named_early_exit_; }
  /// The exit code of a rank that failed long enough ago for mpirun to have ended the job.
  [[nodiscard]] std::optional<int> overdue_failure() const {
    if (!failed_at_ || Clock::now() - *failed_at_ < Seconds(5)) return std::nullopt;
    return marks_.exit_code();
  }

  /// Whether a rank has ended without connecting, while others have been trying to for a while.
  [[nodiscard]] bool waits_for_ended_rank() const {
    return early_exit_at_ && Clock::now() - *early_exit_at_ > Seconds(3) && find_early_exit();
  }
  void name_early_exit() {
    const auto rank = find_early_exit();
    if (!rank || std::exchange(has_named_early_exit_, true)) return;
    write_all(STDERR_FILENO, fmt::format("accel: {} ended before it created an Accelerator, and "
                                         "the other ranks wait for it. Create it on all ranks.\n",
                                         *rank));
  }

 private:
  [[nodiscard]] std::optional<std::string> find_early_exit() const {
    const auto& notes = marks_.notes();
    const auto ended =
        std::ranges::find_if(notes, [](const auto& note) { return note.starts_with("rank"); });
    const bool others_wait = count(is_connecting) > 0 && count(has_connected) == 0;
    return others_wait && ended != notes.end() ? std::optional(*ended) : std::nullopt;
  }

  FailureMarkReader marks_;
  std::optional<Clock::time_point> early_exit_at_;
  bool has_named_early_exit_ = false;
  NoiseFilter filter_;
  Clock::time_point last_output_ = Clock::now();
  std::optional<Clock::time_point> failed_at_;
};

// Returns the exit code of a job that will not end by itself.
std::optional<int> announce_stuck_job(JobErrors& errors, const Placement& placement) {
  if (errors.waits_for_ended_rank()) {
    errors.name_early_exit();
    return 1;
  }
  if (placement.starter != Starter::Mpirun) return std::nullopt;
  const auto code = errors.overdue_failure();
  if (code) {
    warn(fmt::format("mpirun has not ended the failed job{}, and is being killed",
                     placement.machines > 1 ? ", perhaps since a host is cut off" : ""));
  }
  return code;
}

// mpirun keeps some megabytes of files in TMPDIR, and does not always report a failure to.
std::string problem_with_temporary_folder(const Environment& environment) {
  std::string folder = variable_or_empty(environment, "TMPDIR");
  if (folder.empty()) folder = "/tmp";
  std::string path = folder + "/accel-XXXXXX";
  const File probe(mkostemp(path.data(), O_CLOEXEC));
  int error = errno;
  if (probe.get() >= 0) {
    unlink(path.c_str());
    std::signal(SIGXFSZ, SIG_IGN);
    error = posix_fallocate(probe.get(), 0, off_t{8} << 20);
    std::signal(SIGXFSZ, SIG_DFL);
  }
  if (error == 0) return {};
  return fmt::format("mpirun needs room for its files in {}: {}. {}", folder, std::strerror(error),
                     error == EFBIG ? "Raise ulimit -f." : "Set TMPDIR to another folder.");
}

// Says why a job failed where its ranks could not.
void explain_failure(int status, const JobErrors& errors, const Command& command,
                     const Placement& placement) {
  if (placement.starter != Starter::Mpirun) {
    report_killed_helper(command, status);
  } else if (!errors.has_named_a_cause()) {
    const std::string problem = problem_with_temporary_folder(command.environment);
    fmt::print(stderr, "accel: mpirun {}{}{}\n", describe_ending(status),
               problem.empty() ? "" : ". ", problem);
  }
}

// A program that lends a communicator has ranks without an Accelerator. A request to stop would
// kill those, and mpirun then the others before they have saved. So while ranks that train call
// should_stop(), the wrappers hold back a signal that their program would not survive.
class StopHold {
 public:
  void update(const JobErrors& errors, bool is_stopping, const Parent& job) {
    const bool is_needed =
        errors.count(has_borrowed) > 0 && errors.count(can_stop) > errors.count(cannot_stop);
    if (is_needed) needed_at_ = Clock::now();
    // After the training, the program gets a moment to end by itself.
    const bool is_over = is_stopping && Clock::now() - needed_at_ > Seconds(3);
    if (is_in_force_ ? !is_over : !is_needed) return;
    is_in_force_ = !is_in_force_;
    job.signal_children(hold_stop_toggle);
  }

 private:
  bool is_in_force_ = false;
  Clock::time_point needed_at_;
};

// Ends a job: first by a request to stop, then by SIGTERM, then by SIGKILL.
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
  Pipe errors;
  if (placement.starter == Starter::None) {
    // One rank keeps the terminal, for a debugger. Ctrl-C still reaches it only through here.
    command.ignored_signals = {SIGINT, SIGHUP};
  } else {
    // Signals for this process's group must not reach mpirun, which would allow no grace.
    command.own_session = true;
    command.streams[2] = errors.writer.get();
  }
  JobInput input(command, placement);
  Parent parent({command});
  errors.writer = File();
  input.serve_in(parent);
  JobErrors shown(command.environment);
  parent.read_from(std::move(errors.reader), [&](std::string_view text) { shown.show(text); });

  Shutdown shutdown(parent, grace);
  StopHold stop_hold;
  int cause = 0;
  bool was_warned = false;
  for (;;) {
    const auto signal = parent.wait();
    if (const auto status = parent.status()) {
      const int code = exit_code_of(*status);
      if (code != 0 && cause == 0) explain_failure(*status, shown, command, placement);
      return {.exit_code = cause != 0 && (code != 0 || shutdown.was_forced()) ? 128 + cause : code,
              .was_asked_for = was_warned,
              .has_started_ranks = shown.has_heard_of_a_rank()};
    }
    shown.flush_if_quiet();
    if (const auto code = announce_stuck_job(shown, placement))
      return {.exit_code = *code, .was_asked_for = was_warned};
    input.relay_terminal();
    stop_hold.update(shown, was_warned, parent);
    shutdown.escalate_if_late();
    if (!signal) continue;
    const auto number = static_cast<int>(signal->ssi_signo);
    was_warned = true;
    if (number == SIGUSR1) {
      parent.signal_children(number);
    } else if (!shutdown.has_begun() || number == SIGINT) {
      // Only a repeated Ctrl-C is impatience: `timeout`, for one, sends SIGTERM twice.
      cause = number;
      shutdown.escalate();
    }
  }
}

}  // namespace accel::detail
