#pragma once

#include <sys/signalfd.h>

#include <functional>
#include <list>
#include <optional>
#include <utility>

#include "base/process.hpp"

namespace accel::detail {

/// From the launcher to each `accel run-rank`: give the program SIGTERM, and let it finish. SIGTERM
/// itself cannot serve, since mpirun follows it with SIGKILL at once.
inline constexpr int stop_request = SIGUSR2;
/// From the launcher to each `accel run-rank`: hold back any signal that would kill the program.
/// When it comes again, pass on what was held. It is one of the few signals that mpirun forwards.
inline constexpr int hold_stop_toggle = SIGALRM;

/// SIGTERM from a helper's own parent means that the job has failed, and the rank must end at once.
inline bool is_order_to_abort(const signalfd_siginfo& signal, pid_t parent) {
  return signal.ssi_signo == SIGTERM && std::cmp_equal(signal.ssi_pid, parent);
}

/// Prints a message if `accel run-rank` or `run-ranks` was ended by a signal.
void report_killed_helper(const Command& helper, int status);

/// Runs children, and ends all of their descendants when it is destroyed. It takes over this
/// process's signals, so a process has only one at a time.
class Parent {
 public:
  /// Is called with each chunk that is read, and at the end of the stream with an empty one.
  using Reader = std::function<void(std::string_view)>;

  /// `relayed` is a signal to take besides those that ask a process to end.
  explicit Parent(const std::vector<Command>& commands, std::optional<int> relayed = {});
  Parent(const Parent&) = delete;
  Parent& operator=(const Parent&) = delete;
  ~Parent();

  /// Signals the children that are still running.
  void signal_children(int number) const;
  [[nodiscard]] bool children_survive(int signal) const;
  /// `waitpid`'s status, once a child has failed or all have ended, and the streams are drained.
  [[nodiscard]] std::optional<int> status() const { return status_; }

  void read_from(File stream, Reader reader);
  /// `serve` gets the descriptor, and returns whether to go on.
  void when_readable(File stream, std::function<bool(int)> serve);
  /// Serves the streams for a tenth of a second at most. Returns a signal, if one came.
  std::optional<signalfd_siginfo> wait();

 private:
  struct Stream {
    File file;
    std::function<bool(int)> serve;
  };

  /// Returns whether a stream had anything to read.
  bool serve_streams(int milliseconds);

  File signals_;
  std::vector<pid_t> children_;
  std::optional<int> status_;
  std::list<Stream> streams_;
};

}  // namespace accel::detail
