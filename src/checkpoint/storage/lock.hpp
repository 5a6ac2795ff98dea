#pragma once

#include <sys/types.h>

#include "formats/files.hpp"

namespace accel::detail {

/// Keeps other jobs from saving to a folder. The system releases it if this process dies.
class FolderLock {
 public:
  /// Creates and locks `file`, which the destructor removes. If another job holds it, throws an
  /// error that names that job and `folder`. Holds nothing if `file` cannot be written or locked.
  FolderLock(Path file, const Path& folder);
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;
  ~FolderLock();

 private:
  /// Returns false if another process has the lock, or had it a moment ago.
  bool try_lock();

  Path file_;
  File locked_;
  pid_t owner_;
};

inline constexpr std::string_view lock_name = ".accel-lock";

}  // namespace accel::detail
