#include "tracking/log_file.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>

#include "tracking/values.hpp"

namespace accel::detail {
namespace {

File open_log(const Path& path, int flags) {
  return File(open(path.c_str(), O_RDWR | O_APPEND | O_CLOEXEC | flags, 0666));
}

}  // namespace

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

Path numbered(const Path& path, int64_t number) {
  if (number == 1) return path;
  return path.parent_path() /
         fmt::format("{}_{}{}", path.stem().string(), number, path.extension().string());
}

Path reserve_file(const Path& path, int64_t first) {
  require_writable(path.parent_path());
  for (int64_t number = first;; ++number) {
    Path name = numbered(path, number);
    if (open_log(name, O_CREAT | O_EXCL).get() >= 0) return name;
    if (errno != EEXIST) fail("cannot write {}: {}", shown(name), std::strerror(errno));
  }
}

LogFile::LogFile(Path path, File file) : path_(std::move(path)), file_(std::move(file)) {}

LogFile::LogFile(Path path) : path_(std::move(path)) {
  constexpr int most_attempts = 100;
  for (int attempt = 0; attempt < most_attempts; ++attempt) {
    require_writable(path_.parent_path());
    file_ = open_log(path_, O_CREAT);
    require(file_.get() >= 0);
    // Some cluster file systems have no locks. One writer does not need them.
    if (flock(file_.get(), LOCK_EX) != 0 && errno == EINTR) continue;
    if (is_still_named(file_, path_)) return;
  }
  fail("cannot write {}: another process keeps replacing it", shown(path_));
}

std::unique_ptr<LogFile> LogFile::if_free(Path path) {
  File file = open_log(path, 0);
  if (file.get() < 0 || (flock(file.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK))
    return nullptr;
  if (!is_still_named(file, path)) return nullptr;
  return std::unique_ptr<LogFile>(new LogFile(std::move(path), std::move(file)));
}

// Closing is not enough while a child of fork() has the descriptor.
LogFile::~LogFile() { flock(file_.get(), LOCK_UN); }

void LogFile::require(bool has_worked) const {
  if (!has_worked) fail("cannot write {}: {}", shown(path_), std::strerror(errno));
}

int64_t LogFile::size() const {
  struct stat status{};
  require(fstat(file_.get(), &status) == 0);
  return status.st_size;
}

std::string LogFile::read(int64_t offset, int64_t count) const {
  std::string bytes(count, '\0');
  const ssize_t found = pread(file_.get(), bytes.data(), bytes.size(), offset);
  if (found < 0) fail("cannot read {}: {}", shown(path_), std::strerror(errno));
  bytes.resize(found);
  return bytes;
}

bool LogFile::ends_with(std::string_view bytes) const {
  const int64_t offset = size() - std::ssize(bytes);
  return offset >= 0 && read(offset, std::ssize(bytes)) == bytes;
}

void LogFile::append(std::string_view bytes) {
  const int64_t before = size();
  if (write_all(file_.get(), bytes)) return;
  const int reason = errno;
  if (size() > before) truncate(before);
  errno = reason;
  require(false);
}

void LogFile::truncate(int64_t size) { require(ftruncate(file_.get(), size) == 0); }

void LogFile::replace(const LogFile& old) {
  copy_permissions(old.path_, path_);
  require(fsync(file_.get()) == 0 && ::rename(path_.c_str(), old.path_.c_str()) == 0);
  path_ = old.path_;
}

void WriteBuffer::add(std::string_view bytes) {
  if (bytes_.size() > (size_t{256} << 20)) fail("256 MiB of records wait for room on the disk");
  bytes_ += bytes;
}

void WriteBuffer::append_to(LogFile& file) {
  file.append(bytes_);
  bytes_.clear();
}

int64_t RepeatCounter::count(const std::string& name, int64_t step) {
  auto& [last_step, count] = step_and_count_[name];
  count = std::exchange(last_step, step) == step ? count + 1 : 1;
  return count;
}

}  // namespace accel::detail
