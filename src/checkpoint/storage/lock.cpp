#include "checkpoint/storage/lock.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <climits>
#include <fstream>
#include <thread>

#include "base/text.hpp"

namespace accel::detail {
namespace {

std::string describe_this_process() {
  std::array<char, HOST_NAME_MAX + 1> host{};
  gethostname(host.data(), host.size() - 1);
  return fmt::format("{}, process {} on {}, since {}", program_invocation_short_name, getpid(),
                     host.data(), local_time("%F %T"));
}

}  // namespace

FolderLock::FolderLock(Path file, const Path& folder) : file_(std::move(file)), owner_(getpid()) {
  make_folders(file_.parent_path());
  // A job that was just killed may need a moment to die.
  constexpr int attempts = 20;
  for (int attempt = 0; attempt < attempts; ++attempt) {
    if (try_lock()) return;
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  }
  std::string holder;
  std::getline(std::ifstream(file_), holder);
  fail("another job is saving to {}: {}. Give each job a folder of its own, or stop that one.",
       shown(folder), printable(holder));
}

// Unlike flock(), fcntl()'s lock is not inherited by a forked child, which may outlive the job.
bool FolderLock::try_lock() {
  File file(open(file_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666));
  if (file.get() < 0) return true;
  struct flock whole{};
  whole.l_type = F_WRLCK;
  if (fcntl(file.get(), F_SETLK, &whole) != 0) {
    const bool is_taken = errno == EACCES || errno == EAGAIN;
    if (!is_taken) unlink(file_.c_str());
    return !is_taken;
  }
  if (!is_still_named(file, file_)) return false;
  // On a full disk the lock holds without its note.
  if (ftruncate(file.get(), 0) == 0) write_all(file.get(), describe_this_process() + '\n');
  locked_ = std::move(file);
  return true;
}

FolderLock::~FolderLock() {
  if (locked_.get() >= 0 && getpid() == owner_) unlink(file_.c_str());
}

}  // namespace accel::detail
