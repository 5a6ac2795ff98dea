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

/// Runs one child, and ends all of its descendants when it is destroyed. It takes over this
/// process's signals, so a process has only one.
class Parent {
 public:
  /// Gets what was read, and at the end an empty text.
  using Reader = std::function<void(std::string_view)>;

  explicit Parent(const Command& command);
  Parent(const Parent&) = delete;
  Parent& operator=(const Parent&) = delete;
  ~Parent();

  [[nodiscard]] pid_t child() const { return child_; }
  /// `waitpid`'s status, once the child has ended and its streams are drained.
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
  pid_t child_ = 0;
  std::optional<int> status_;
  std::list<Stream> streams_;
};

}  // namespace accel::detail
