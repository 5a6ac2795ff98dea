// Ranks opening and checking stored files together.
#pragma once

#include "checkpoint/storage/stored_checkpoint.hpp"
#include "comm/communicator.hpp"

namespace accel::detail {

/// The ranks that see the same copy of a file as this rank.
struct Readers {
  /// Collective.
  Readers(Communicator& ranks, std::string_view call, const Path& file);

  int64_t count = 0;
  /// This rank's position among them.
  int64_t index = 0;
};

/// Collective. Splits the checks among the readers, on all of which `list` must return the same.
void run_checks(Communicator& ranks, std::string_view call, const Readers& readers,
                const std::function<std::vector<Check>()>& list);

struct VerifiedCheckpoint {
  StoredCheckpoint stored;
  Readers readers;
};

/// Collective. Returns the manifest id that each rank sees in `folder`, or "". After a kill between
/// two disks' commits, one disk has only the stage of the id that the other has published.
std::vector<std::string> published_ids(Communicator& ranks, std::string_view call,
                                       const Path& folder);

/// Collective. Throws `Damage` on all ranks unless all find the same checkpoint, and it is intact.
VerifiedCheckpoint open_verified(Communicator& ranks, std::string_view call, const Path& folder);

/// Throws if another program has overwritten the checkpoint since it was opened.
void require_unchanged(const StoredCheckpoint& checkpoint);

}  // namespace accel::detail
