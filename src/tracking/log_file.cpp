#include "tracking/log_file.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <cstring>

#include "checkpoint/storage/files.hpp"
#include "tracking/values.hpp"

namespace accel::detail {

Path run_folder(const Path& logging_dir, const TrackerRun& run) {
  return logging_dir / as_file_name(run.project_name) / as_file_name(run.run_name);
}

void require_writable(const Path& folder) {
  std::error_code error;
  create_directories(folder, error);
  if (!error && access(folder.c_str(), W_OK | X_OK) != 0)
    error.assign(errno, std::system_category());
  if (error) fail("cannot write to {}: {}", shown(folder), error.message());
}

void LogFile::add(std::string_view bytes) {
  constexpr size_t most_waiting = size_t{256} << 20;
  if (waiting_.size() > most_waiting) flush();
  waiting_ += bytes;
}

void LogFile::flush() {
  const auto give_up = [&] { fail("cannot write {}: {}", shown(path_), std::strerror(errno)); };
  if (file_.get() < 0) {
    require_writable(path_.parent_path());
    file_ = File(open(path_.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
    if (file_.get() < 0) give_up();
  }
  while (!waiting_.empty()) {
    const ssize_t written = ::write(file_.get(), waiting_.data(), waiting_.size());
    if (written < 0 && errno != EINTR) give_up();
    if (written > 0) waiting_.erase(0, written);
  }
}

}  // namespace accel::detail
