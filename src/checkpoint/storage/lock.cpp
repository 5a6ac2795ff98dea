#include "checkpoint/storage/lock.hpp"

#include <fcntl.h>
#include <sys/stat.h>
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
  const int descriptor = open(file_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666);
  if (descriptor < 0) return true;
  struct flock whole{};
  whole.l_type = F_WRLCK;
  if (fcntl(descriptor, F_SETLK, &whole) != 0) {
    const bool is_taken = errno == EACCES || errno == EAGAIN;
    close(descriptor);
    if (!is_taken) unlink(file_.c_str());
    return !is_taken;
  }
  struct stat locked{};
  struct stat named{};
  if (fstat(descriptor, &locked) != 0 || stat(file_.c_str(), &named) != 0 ||
      locked.st_ino != named.st_ino) {
    close(descriptor);
    return false;
  }
  descriptor_ = descriptor;
  // On a full disk the lock holds without its note.
  if (ftruncate(descriptor_, 0) == 0) dprintf(descriptor_, "%s\n", describe_this_process().c_str());
  return true;
}

FolderLock::~FolderLock() {
  if (descriptor_ < 0) return;
  if (getpid() == owner_) unlink(file_.c_str());
  close(descriptor_);
}

}  // namespace accel::detail
