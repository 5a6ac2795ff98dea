#pragma once

#include <sys/signalfd.h>

#include <functional>
#include <list>
#include <optional>

#include "base/process.hpp"

namespace accel::detail {

/// From the launcher to each `accel run-rank`: give the program SIGTERM, and let it finish. SIGTERM
/// itself cannot serve, since mpirun follows it with SIGKILL at once.
inline constexpr int stop_request = SIGUSR2;

/// Runs children, and ends all of their descendants when it is destroyed. It takes over this
/// process's signals, so a process has only one at a time.
class Parent {
 public:
  /// Gets what was read, and at the end an empty text.
  using Reader = std::function<void(std::string_view)>;

  explicit Parent(const std::vector<Command>& commands);
  Parent(const Parent&) = delete;
  Parent& operator=(const Parent&) = delete;
  ~Parent();

  /// Those that are still running.
  void signal_children(int number) const;
  /// `waitpid`'s status, once a child has failed or all have ended, and the streams are drained.
  [[nodiscard]] std::optional<int> status() const { return status_; }

  void read_from(File stream, Reader reader);
  /// Serves the streams for a tenth of a second at most. Returns a signal, if one came.
  std::optional<signalfd_siginfo> wait();

 private:
  struct Stream {
    File file;
    Reader reader;
  };

  /// Returns whether a stream had anything to read.
  bool serve_streams(int milliseconds);

  File signals_;
  std::vector<pid_t> children_;
  std::optional<int> status_;
  std::list<Stream> streams_;
};

}  // namespace accel::detail
