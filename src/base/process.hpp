// Starting other programs. No shell is involved, so arguments stay as they are.
#pragma once

#include <sys/types.h>

#include <array>
#include <csignal>
#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include "base/environment.hpp"
#include "base/waiting.hpp"

namespace accel::detail {

/// Puts /dev/null in place of a closed standard input, output or error. Otherwise the next file to
/// be opened would take its number, and whatever is printed. It is done when accel is loaded.
void reserve_standard_streams() noexcept;

/// Owns a file descriptor. A descriptor from 0 to 2 is moved to a higher number.
class File {
 public:
  explicit File(int descriptor = -1);
  File(File&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}
  File& operator=(File&& other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    return *this;
  }
  ~File();

  [[nodiscard]] int get() const { return descriptor_; }
  [[nodiscard]] int release() { return std::exchange(descriptor_, -1); }

 private:
  int descriptor_;
};

struct Pipe {
  Pipe();
  File reader;
  File writer;
};

/// Returns false, with `errno` set, if not all of it could be written.
bool write_all(int descriptor, std::string_view bytes);

struct Command {
  std::vector<std::string> words;
  Environment environment;
  std::filesystem::path directory{};
  /// Standard input, output and error. A negative one is inherited.
  std::array<int, 3> streams{-1, -1, -1};
  /// What the child is sent when the calling thread ends, even by SIGKILL.
  int death_signal = SIGKILL;
  /// Starts a new session and process group, which the terminal's signals do not reach.
  bool own_session = false;
  std::vector<int> ignored_signals{};
};

/// Where `execvp` would find the program. Throws, with the reason, if that is nowhere.
std::filesystem::path find_program(const std::string& name, const Environment& environment);

/// Throws if the program cannot be started. The child has no signal blocked.
pid_t spawn(const Command& command);

/// Converts `waitpid`'s status to a shell's exit code.
int exit_code_of(int status);

/// Describes `waitpid`'s status as "exited with code 1" or "was ended by signal 9 (Killed)".
std::string describe_ending(int status);

struct Captured {
  int exit_code = 0;
  bool timed_out = false;
  std::string output;
  std::string errors;
};

/// Runs the command in a process group of its own, which it kills after `timeout`.
Captured capture(Command command, Seconds timeout, std::string_view input = {});

}  // namespace accel::detail
