#include "cli/parent.hpp"

#include <poll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "base/process_table.hpp"
#include "base/report.hpp"
#include "base/sockets.hpp"
#include "base/text.hpp"

namespace accel::detail {
namespace {

std::vector<pid_t> own_children() {
  std::vector<pid_t> children;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc", ignored)) {
    const auto process =
        static_cast<pid_t>(parse_integer(entry.path().filename().string()).value_or(0));
    if (process > 0 && parent_of(process) == getpid()) children.push_back(process);
  }
  return children;
}

// LLVM's OpenMP runtime makes this file in each process, and removes it only at a normal exit.
void remove_leftovers(pid_t ended) {
  shm_unlink(fmt::format("/__KMP_REGISTERED_LIB_{}_{}", ended, getuid()).c_str());
}

pid_t reap(pid_t child, int* status, int options) {
  const pid_t ended = waitpid(child, status, options);
  if (ended > 0) remove_leftovers(ended);
  return ended;
}

// A child's id cannot be reused before it is reaped, and its own children then become ours.
void end_descendants() {
  while (reap(-1, nullptr, WNOHANG) >= 0) {
    auto children = own_children();
    std::erase_if(children, [](pid_t child) { return kill(child, SIGKILL) != 0; });
    if (children.empty()) return;
    for (const pid_t child : children) reap(child, nullptr, 0);
  }
}

File take_signals(std::optional<int> relayed) {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int number : {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGPIPE, SIGUSR1, stop_request}) {
    // nohup and a shell's `&` ask for some to be ignored.
    struct sigaction action{};
    sigaction(number, nullptr, &action);
    if (action.sa_handler != SIG_IGN) sigaddset(&signals, number);
  }
  if (relayed) sigaddset(&signals, *relayed);
  std::signal(SIGCHLD, SIG_DFL);  // If it were ignored, exit codes would be lost.
  sigaddset(&signals, SIGCHLD);
  sigprocmask(SIG_BLOCK, &signals, nullptr);
  File file(signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK));
  if (file.get() < 0) fail("cannot watch for signals: {}", std::strerror(errno));
  return file;
}

}  // namespace

void report_killed_helper(const Command& helper, int status) {
  if (!WIFSIGNALED(status)) return;
  write_all(STDERR_FILENO, fmt::format("accel: the helper process 'accel {}' on {} {}\n",
                                       helper.words.at(1), host_name(), describe_ending(status)));
}

Parent::Parent(const std::vector<Command>& commands, std::optional<int> relayed)
    : signals_(take_signals(relayed)) {
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  for (const Command& command : commands) children_.push_back(spawn(command));
}

void Parent::signal_children(int number) const {
  for (const pid_t child : children_) kill(child, number);
}

bool Parent::children_survive(int signal) const {
  return std::ranges::all_of(children_,
                             [&](pid_t child) { return survives_signal(child, signal); });
}

Parent::~Parent() {
  try {
    end_descendants();
  } catch (const std::exception& error) {
    std::fputs(error.what(), stderr);
  }
}

void Parent::read_from(File stream, Reader reader) {
  when_readable(std::move(stream), [reader = std::move(reader)](int descriptor) {
    std::string bytes(size_t{1} << 16, '\0');
    bytes.resize(std::max<ssize_t>(0, read(descriptor, bytes.data(), bytes.size())));
    reader(bytes);
    return !bytes.empty();
  });
}

void Parent::when_readable(File stream, std::function<bool(int)> serve) {
  streams_.push_back({.file = std::move(stream), .serve = std::move(serve)});
}

bool Parent::serve_streams(int milliseconds) {
  std::vector<pollfd> watched;
  for (const Stream& stream : streams_) watched.push_back({stream.file.get(), POLLIN, 0});
  watched.push_back({signals_.get(), POLLIN, 0});
  poll(watched.data(), watched.size(), milliseconds);

  bool served = false;
  auto events = watched.begin();
  streams_.remove_if([&](const Stream& stream) {
    if ((events++)->revents == 0) return false;
    served = true;
    return !stream.serve(stream.file.get());
  });
  return served;
}

std::optional<signalfd_siginfo> Parent::wait() {
  serve_streams(100);
  signalfd_siginfo signal{};
  if (read(signals_.get(), &signal, sizeof signal) < 0) return std::nullopt;
  if (signal.ssi_signo != SIGCHLD) return signal;
  int status = 0;
  for (pid_t ended = 0; (ended = reap(-1, &status, WNOHANG)) > 0;) {
    if (std::erase(children_, ended) == 0 || status_) continue;
    if (status != 0 || children_.empty()) status_ = status;
  }
  if (status_) {
    end_descendants();
    while (serve_streams(0)) continue;
  }
  return std::nullopt;
}

}  // namespace accel::detail
