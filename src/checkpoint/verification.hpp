// Ranks opening and checking stored files together.
#pragma once

#include "checkpoint/storage/stored_checkpoint.hpp"
#include "comm/communicator.hpp"

namespace accel::detail {

/// The ranks that see one copy of a file.
struct Readers {
  /// Collective.
  Readers(Communicator& ranks, std::string_view call, const Path& file);

  int64_t count = 0;
  /// Of this rank among them.
  int64_t index = 0;
};

/// Collective. The readers divide the checks, which they must all list alike.
void run_checks(Communicator& ranks, std::string_view call, const Readers& readers,
                const std::function<std::vector<Check>()>& list);

struct VerifiedCheckpoint {
  StoredCheckpoint stored;
  Readers readers;
};

/// Collective. Throws `Damage` on all ranks unless all find the same checkpoint, whole.
VerifiedCheckpoint open_verified(Communicator& ranks, std::string_view call, const Path& folder);

/// Throws if another program has saved over it since it was opened.
void require_unchanged(const StoredCheckpoint& checkpoint);

}  // namespace accel::detail
