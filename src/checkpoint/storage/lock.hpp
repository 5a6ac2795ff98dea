#pragma once

#include <sys/types.h>

#include "formats/files.hpp"

namespace accel::detail {

/// Keeps other jobs from saving to a folder. The system releases it if this process dies.
class FolderLock {
 public:
  /// Locks `file`, which it makes and later removes. Throws an error that names `folder` and the
  /// other job if there is one. Holds nothing if `file` may not be written or cannot be locked.
  FolderLock(Path file, const Path& folder);
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;
  ~FolderLock();

 private:
  /// Returns false if another process has the lock, or had it a moment ago.
  bool try_lock();

  Path file_;
  int descriptor_ = -1;
  pid_t owner_;
};

inline constexpr std::string_view lock_name = ".accel-lock";

}  // namespace accel::detail
