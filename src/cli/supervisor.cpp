#include "cli/supervisor.hpp"

#include <poll.h>
#include <unistd.h>

#include <climits>

#include "base/report.hpp"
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

Ending supervise(Command command, bool shares_terminal, Seconds grace) {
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
  NoiseFilter filter;
  auto last_output = Clock::now();
  const auto show = [&](std::string_view text) {
    write_all(STDERR_FILENO, filter.pass(text));
    last_output = Clock::now();
  };
  parent.read_from(std::move(errors.reader), show);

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
    if (Clock::now() - last_output > Seconds(1)) show({});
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
