#include "base/console.hpp"

#include <fmt/format.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <mutex>

#include "base/environment.hpp"
#include "base/text.hpp"
#include "base/variables.hpp"

namespace accel::detail {
namespace {

constexpr std::string_view erase_to_end = "\x1b[K";

struct Terminal {
  int columns = 0;
  bool shows_output = false;
};

int measured_columns() {
  winsize size{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 ? size.ws_col : 0;
}

Terminal own_terminal(const Environment& environment) {
  if (isatty(STDERR_FILENO) == 0 || variable_or_empty(environment, "TERM") == "dumb") return {};
  const int columns = measured_columns();
  return {.columns = columns > 0 ? columns : 80, .shows_output = isatty(STDOUT_FILENO) != 0};
}

const Terminal& terminal() {
  static const Terminal found = [] {
    const auto environment = read_environment();
    const auto told = environment.find(terminal_variable);
    if (told == environment.end()) return own_terminal(environment);
    auto fields = split(told->second, ',');
    fields.resize(2);
    const int64_t columns = std::clamp<int64_t>(parse_integer(fields[0]).value_or(0), 0, 1000);
    return Terminal{.columns = static_cast<int>(columns),
                    .shows_output = columns > 0 && fields[1] == "1"};
  }();
  return found;
}

struct Status {
  std::mutex mutex;
  std::string text;
};

// Never destroyed, since a thread may warn while the process exits.
Status& status() {
  static auto* const only = new Status;
  return *only;
}

void put(std::FILE* stream, std::string_view bytes) {
  std::fwrite(bytes.data(), 1, bytes.size(), stream);
  std::fflush(stream);
}

// The cursor goes back to the start, so that a line from any rank or stream can take the place.
// mpirun passes on only whole lines, so it gets there by a step up and a line feed.
void draw_status() { put(stderr, fmt::format("\r{}{}\x1bM\r\n", status().text, erase_to_end)); }

}  // namespace

std::string describe_terminal() {
  const Terminal own = own_terminal(read_environment());
  return fmt::format("{},{:d}", own.columns, own.shows_output);
}

int terminal_columns() {
  const int now = terminal().columns > 0 ? measured_columns() : 0;
  return now > 0 ? now : terminal().columns;
}

void write_line(std::FILE* stream, std::string_view text) {
  const bool is_shown = stream == stdout ? terminal().shows_output : terminal().columns > 0;
  const std::scoped_lock lock(status().mutex);
  put(stream, fmt::format("{}{}\n", is_shown ? erase_to_end : "", text));
  if (is_shown && !status().text.empty()) draw_status();
}

void show_status(std::string text) {
  const std::scoped_lock lock(status().mutex);
  status().text = std::move(text);
  draw_status();
}

}  // namespace accel::detail
