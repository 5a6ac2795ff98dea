// How ranks write a folder together, so that it has all its new files or none.
#pragma once

#include "checkpoint/storage/lock.hpp"
#include "checkpoint/storage/manifest.hpp"
#include "checkpoint/storage/weight_files.hpp"
#include "state/job.hpp"

namespace accel::detail {

/// Where this rank writes during a save. One rank per disk, its committer, publishes the stage.
struct Destination {
  Stage stage;
  std::string id;
  /// Each rank's committer: the lowest rank that writes to the same disk.
  std::vector<int64_t> committers;
  int rank = 0;
  std::shared_ptr<FolderLock> lock{};

  [[nodiscard]] int64_t committer() const { return committers[rank]; }
  [[nodiscard]] bool commits() const { return committer() == rank; }
};

enum class Disks : std::uint8_t {
  Shared,     ///< Throws unless all ranks see rank 0's stage.
  FirstOnly,  ///< Only rank 0 will write.
  EachNode,   ///< A host that does not see rank 0's stage gets one of its own.
};

/// Collective. Creates a stage on each disk. A committer first calls `claim`, which must keep other
/// jobs away. Without a `claim`, it locks the target for as long as the result lives.
Destination open_destination(const Job& job, std::string_view call, const Path& target, Disks disks,
                             const std::function<void()>& claim = nullptr);

struct PlannedFile {
  FileRecipe recipe;
  /// Whether this rank writes the file. Otherwise it only takes part in gathering its tensors.
  bool is_own = true;
  /// Whether the recipe may make collective calls.
  bool is_gathered = false;
};

struct Commit {
  std::string call;
  Destination destination;
  /// Ranks that gather tensors together must list their files in the same order.
  std::vector<PlannedFile> files{};
  /// A committer calls it when all files are in their stages. It may add files, and returns the
  /// names of those in the target that are obsolete. Files on other disks are marked as remote.
  std::function<std::set<std::string>(const Stage&, std::vector<ListedFile>)> complete{};
  /// A committer calls it when all have committed. If it throws, that is only a warning.
  std::function<void()> afterwards{};
};

/// Collective. Writes the files and publishes them. If any rank fails, all throw, and the target
/// has either all its old files or all the new ones.
void run_commit(Communicator& ranks, const Commit& commit);

}  // namespace accel::detail
