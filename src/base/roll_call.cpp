#include "base/roll_call.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/text.hpp"
#include "base/variables.hpp"

namespace accel::detail {

std::string roll_call_address(const Pipe& pipe) {
  struct stat facts{};
  fstat(pipe.reader.get(), &facts);
  return fmt::format("/proc/{}/fd/{},{}", getpid(), pipe.reader.get(), facts.st_ino);
}

void answer_roll_call(const Environment& environment, std::string_view progress) {
  const auto fields = split(variable_or_empty(environment, roll_call_variable), ',');
  // In a container, the path may be another process's.
  struct stat facts{};
  if (fields.size() != 2 || stat(fields[0].c_str(), &facts) != 0 || !S_ISFIFO(facts.st_mode) ||
      fields[1] != std::to_string(facts.st_ino)) {
    return;
  }
  const File pipe(open(fields[0].c_str(), O_RDWR | O_NONBLOCK | O_CLOEXEC));
  if (pipe.get() >= 0) write_all(pipe.get(), progress);
}

}  // namespace accel::detail
