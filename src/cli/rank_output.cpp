#include "cli/rank_output.hpp"

#include <fcntl.h>
#include <pty.h>
#include <unistd.h>

#include <cstring>
#include <memory>

#include "base/report.hpp"
#include "base/text.hpp"

namespace accel::detail {
namespace {

// torchrun's notation: 1 is output, 2 errors and 3 both, for all ranks or as `LOCAL_RANK:N,...`.
bool selects(const Config& config, std::string_view id, int stream, int64_t local_rank) {
  int64_t chosen = 0;
  for (const std::string& item : split(config.text(id), ',')) {
    const auto parts = split(item, ':');
    const int64_t streams = parts.empty() ? -1 : parse_integer(parts.back()).value_or(-1);
    const int64_t rank = parts.size() == 2 ? parse_integer(parts[0]).value_or(-1) : local_rank;
    if (streams < 0 || streams > 3 || rank < 0 || parts.size() > 2) {
      fail(
          "{} is '{}', but must be 0 (nothing), 1 (output), 2 (errors), 3 (both), or pairs of a "
          "local rank and one of those, as in 0:3,1:2",
          config.find(id)->origin.place, printable(config.text(id)));
    }
    if (rank == local_rank) chosen = streams;
  }
  return (chosen & stream) != 0;
}

File open_log(const std::filesystem::path& folder, int stream) {
  std::error_code ignored;
  create_directories(folder, ignored);
  const auto path = folder / (stream == STDOUT_FILENO ? "stdout.log" : "stderr.log");
  File file(open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
  if (file.get() < 0) fail("cannot write {}: {}", printable(path.string()), std::strerror(errno));
  return file;
}

// A program flushes each line to a terminal, but would keep lines for a pipe, and lose them if
// killed.
Relay open_channel(int stream) {
  termios raw{};
  cfmakeraw(&raw);
  std::array<int, 2> ends{};
  if (stream == STDOUT_FILENO && openpty(ends.data(), &ends[1], nullptr, &raw, nullptr) == 0) {
    for (const int end : ends) fcntl(end, F_SETFD, FD_CLOEXEC);
    return {.writer = File(ends[1]), .source = File(ends[0])};
  }
  Pipe pipe;
  return {.writer = std::move(pipe.writer), .source = std::move(pipe.reader)};
}

struct Outlet {
  File log;
  int console = -1;
  std::string prefix;
  std::string unfinished;

  void take(std::string_view text) {
    if (log.get() >= 0 && !write_all(log.get(), text)) {
      warn(fmt::format("the log file ends here: {}", std::strerror(errno)));
      log = File();
    }
    if (console >= 0) write_all(console, prefix.empty() ? std::string(text) : whole_lines(text));
  }

  // Held back until they are whole, so that ranks do not cut into each other's lines.
  std::string whole_lines(std::string_view text) {
    constexpr size_t longest = size_t{1} << 16;
    if (text.empty() && !unfinished.empty()) text = "\n";
    std::string lines;
    for (const char letter : text) {
      unfinished += letter;
      if (letter != '\n' && letter != '\r' && unfinished.size() < longest) continue;
      lines += prefix + std::exchange(unfinished, {});
    }
    return lines;
  }
};

}  // namespace

void check_output_settings(const Config& config) {
  for (const char* id : {"tee", "redirects"}) selects(config, id, STDOUT_FILENO, 0);
  if (config.text("redirects") != "0" && config.find("log_dir") == nullptr) {
    fail("{} needs --log_dir, or the output would be lost", config.find("redirects")->origin.place);
  }
}

Relay make_relay(const Config& config, int stream, int64_t rank, int64_t local_rank) {
  const bool prefixed = selects(config, "tee", stream, local_rank);
  const std::filesystem::path folder = config.text("log_dir");
  if (!prefixed && folder.empty()) return {};
  const auto outlet = std::make_shared<Outlet>();
  if (!folder.empty()) outlet->log = open_log(folder / fmt::format("rank_{}", rank), stream);
  if (prefixed) outlet->prefix = fmt::format("[{}{}]:", config.text("role"), rank);
  if (prefixed || !selects(config, "redirects", stream, local_rank)) outlet->console = stream;
  Relay relay = open_channel(stream);
  relay.reader = [outlet](std::string_view text) { outlet->take(text); };
  return relay;
}

}  // namespace accel::detail
