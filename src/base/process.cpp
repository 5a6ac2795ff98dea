#include "base/process.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "base/report.hpp"
#include "base/text.hpp"

namespace accel::detail {
namespace {

std::vector<char*> pointers_to(std::vector<std::string>& words) {
  std::vector<char*> pointers;
  pointers.reserve(words.size() + 1);
  for (std::string& word : words) pointers.push_back(word.data());
  pointers.push_back(nullptr);
  return pointers;
}

// Runs between fork and exec, so it may not allocate.
bool set_up_child(const Command& command, pid_t parent) {
  for (const int number : command.ignored_signals) std::signal(number, SIG_IGN);
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  // The parent may have died before the request.
  if (prctl(PR_SET_PDEATHSIG, command.death_signal) != 0 || getppid() != parent) return false;
  if (command.own_session && setsid() < 0) return false;
  for (int stream = 0; const int source : command.streams) {
    if (source >= 0 && dup2(source, stream) < 0) return false;
    ++stream;
  }
  return command.directory.empty() || chdir(command.directory.c_str()) == 0;
}

// Unlike a pipe, it never fills up, and a process left behind cannot keep the reader waiting.
File memory_file(std::string_view contents) {
  File file(memfd_create("accel-capture", MFD_CLOEXEC));
  if (file.get() < 0 || !write_all(file.get(), contents)) {
    fail("cannot make a file in memory: {}", std::strerror(errno));
  }
  lseek(file.get(), 0, SEEK_SET);
  if (contents.empty()) fcntl(file.get(), F_SETFL, O_APPEND);
  return file;
}

std::string contents_of(const File& file) {
  std::string text(lseek(file.get(), 0, SEEK_END), '\0');
  text.resize(std::max<ssize_t>(0, pread(file.get(), text.data(), text.size(), 0)));
  return text;
}

[[maybe_unused]] const bool are_streams_reserved = (reserve_standard_streams(), true);

}  // namespace

void reserve_standard_streams() noexcept {
  // open() returns the lowest free number.
  int descriptor = 0;
  while (descriptor >= 0 && descriptor <= STDERR_FILENO) descriptor = open("/dev/null", O_RDWR);
  if (descriptor >= 0) close(descriptor);
}

File::File(int descriptor) : descriptor_(descriptor) {
  if (descriptor < 0 || descriptor > STDERR_FILENO) return;
  descriptor_ = fcntl(descriptor, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
  close(descriptor);
  reserve_standard_streams();
}

File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
}

Pipe::Pipe() {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) fail("cannot make a pipe: {}", std::strerror(errno));
  reader = File(ends[0]);
  writer = File(ends[1]);
}

bool write_all(int descriptor, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = write(descriptor, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) return false;
    if (written > 0) bytes.remove_prefix(written);
  }
  return true;
}

std::filesystem::path find_program(const std::string& name, const Environment& environment) {
  const auto runnable = [](const std::filesystem::path& path) {
    std::error_code ignored;
    return is_regular_file(path, ignored) && access(path.c_str(), X_OK) == 0;
  };
  if (name.find('/') != std::string::npos) {
    if (runnable(name)) return name;
    const bool exists = access(name.c_str(), F_OK) == 0;
    fail("cannot start {}: {}", printable(name),
         exists ? "it is not an executable file" : "there is no such file");
  }
  const auto path = environment.find("PATH");
  for (const auto& folder :
       split(path == environment.end() ? "/bin:/usr/bin" : path->second, ':')) {
    auto candidate = std::filesystem::path(folder.empty() ? "." : folder) / name;
    if (runnable(candidate)) return candidate;
  }
  fail("cannot start {}: it is not on PATH", printable(name));
}

pid_t spawn(const Command& command) {
  if (command.words.empty()) fail("cannot start an empty command");
  const std::string& name = command.words[0];
  const bool is_path = name.find('/') != std::string::npos;
  const auto program = absolute(
      find_program(is_path ? (command.directory / name).string() : name, command.environment));
  std::vector<std::string> words = command.words;
  std::vector<std::string> variables;
  for (const auto& [key, value] : command.environment) variables.push_back(key + '=' += value);
  const auto argv = pointers_to(words);
  const auto envp = pointers_to(variables);

  Pipe failure;  // Closes unwritten if exec succeeds.
  const pid_t parent = getpid();
  const pid_t child = fork();
  if (child < 0) fail("cannot start {}: {}", printable(name), std::strerror(errno));
  int error = 0;
  if (child == 0) {
    if (set_up_child(command, parent)) execvpe(program.c_str(), argv.data(), envp.data());
    error = errno;
    _exit(write(failure.writer.get(), &error, sizeof error) < 0 ? 126 : 127);
  }
  failure.writer = File();
  if (TEMP_FAILURE_RETRY(read(failure.reader.get(), &error, sizeof error)) <= 0) return child;
  waitpid(child, nullptr, 0);
  fail("cannot start {}: {}", printable(name), std::strerror(error));
}

int exit_code_of(int status) {
  return WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
}

std::string describe_ending(int status) {
  if (!WIFSIGNALED(status)) return fmt::format("exited with code {}", WEXITSTATUS(status));
  return fmt::format("was ended by signal {} ({})", WTERMSIG(status), strsignal(WTERMSIG(status)));
}

Captured capture(Command command, Seconds timeout, std::string_view input) {
  const std::array files{memory_file(input), memory_file({}), memory_file({})};
  command.streams = {files[0].get(), files[1].get(), files[2].get()};
  command.own_session = true;
  const pid_t child = spawn(command);

  int status = 0;
  const auto ends_within = [&](Seconds time) {
    return wait_until([&] { return waitpid(child, &status, WNOHANG) != 0; }, time) ==
           WaitResult::Ready;
  };
  const bool timed_out = !ends_within(timeout);
  if (timed_out) {
    // A launcher gets a moment to end ranks that are outside its group.
    kill(-child, SIGTERM);
    const bool ended = ends_within(Seconds(5));
    kill(-child, SIGKILL);
    if (!ended) waitpid(child, &status, 0);
  }
  return {.exit_code = timed_out && status == 0 ? 128 + SIGTERM : exit_code_of(status),
          .timed_out = timed_out,
          .output = contents_of(files[1]),
          .errors = contents_of(files[2])};
}

}  // namespace accel::detail
