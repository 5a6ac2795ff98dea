#pragma once

#include <map>

#include "formats/files.hpp"

namespace accel::tests {

enum class Fault : std::uint8_t {
  Error,     ///< One change fails.
  FullDisk,  ///< From then on, all that need space.
  /// From then on nothing happens. Then what was not synced is lost: of files' data,
  LostData,
  /// or of new names too. Removals stay, which is the worse case.
  LostNames,
};

/// While alive, makes this process's changes to checkpoints go wrong from the one numbered `first`.
class FaultyDisk {
 public:
  FaultyDisk(Fault fault, int64_t first);
  FaultyDisk(const FaultyDisk&) = delete;
  FaultyDisk& operator=(const FaultyDisk&) = delete;
  ~FaultyDisk() { detail::observe_file_changes(nullptr); }

  [[nodiscard]] bool has_struck() const { return changes_ > first_; }
  /// Leaves the files as the machine would find them after a restart.
  void lose_unsynced();

 private:
  int observe(const detail::FileChange& change);
  void record(const detail::FileChange& change);

  Fault fault_;
  int64_t first_;
  int64_t changes_ = 0;
  /// By inode, so that they follow renames.
  std::map<uint64_t, int> unsynced_data_;
  /// Oldest first, with the inode of the folder whose sync makes each durable.
  std::vector<std::pair<uint64_t, detail::FileChange>> unsynced_names_;
};

}  // namespace accel::tests
