#include "support/faulty_disk.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

namespace accel::tests {
namespace {

using detail::FileChange;
using enum FileChange::Kind;

uint64_t inode_of(const detail::Path& path) {
  struct stat status{};
  return stat(path.c_str(), &status) == 0 ? status.st_ino : 0;
}

}  // namespace

FaultyDisk::FaultyDisk(Fault fault, int64_t first) : fault_(fault), first_(first) {
  detail::observe_file_changes([this](const FileChange& change) { return observe(change); });
}

int FaultyDisk::observe(const FileChange& change) {
  const int64_t number = changes_++;
  if (number < first_) {
    record(change);
    return 0;
  }
  if (fault_ == Fault::Error) return number == first_ ? EIO : 0;
  if (fault_ == Fault::FullDisk) return change.kind == Remove ? 0 : ENOSPC;
  return EIO;
}

void FaultyDisk::record(const FileChange& change) {
  const uint64_t inode = inode_of(change.path);
  if (change.kind == Write && !unsynced_data_.contains(inode)) {
    unsynced_data_[inode] = open(change.path.c_str(), O_WRONLY | O_CLOEXEC);
  } else if (change.kind == Sync) {
    if (const auto file = unsynced_data_.extract(inode)) ::close(file.mapped());
    std::erase_if(unsynced_names_, [&](const auto& name) { return name.first == inode; });
  } else if (change.kind == Create || change.kind == MakeFolder || change.kind == Rename) {
    const auto& name = change.kind == Rename ? change.destination : change.path;
    unsynced_names_.emplace_back(inode_of(name.parent_path()), change);
  }
}

void FaultyDisk::lose_unsynced() {
  for (const auto& [inode, descriptor] : std::exchange(unsynced_data_, {})) {
    if (fault_ >= Fault::LostData && ftruncate(descriptor, 0) != 0)
      throw std::runtime_error("cannot truncate");
    ::close(descriptor);
  }
  // A name may since have moved, with the folder that holds it.
  for (size_t index = unsynced_names_.size(); fault_ == Fault::LostNames && index-- > 0;) {
    const auto& [folder, change] = unsynced_names_[index];
    std::error_code ignored;
    if (change.kind == Rename) {
      std::filesystem::rename(change.destination, change.path, ignored);
    } else if (inode_of(change.path.parent_path()) == folder) {
      remove_all(change.path);
    } else {
      throw std::runtime_error("a folder moved before its entry was synced: " +
                               change.path.string());
    }
  }
}

}  // namespace accel::tests
