// A model's weights on their own, whichever call saved them.
#pragma once

#include "checkpoint/storage/stored_checkpoint.hpp"

namespace accel::detail {

struct StoredModel {
  /// Takes a weight file, an index, a folder with either, or a checkpoint, of which it takes the
  /// first model. Reads only headers.
  explicit StoredModel(const Path& path);

  /// Set if it is one of accel's.
  std::optional<StoredCheckpoint> checkpoint;
  StoredTensors tensors;
  /// Of the files that hold the tensors, as far as they have checksums.
  std::vector<Check> checks;
};

/// The files of an earlier export to `folder`. Throws if the new `files` would damage a checkpoint
/// there.
std::set<std::string> replaced_by_export(const Path& folder, std::span<const ListedFile> files,
                                         Serialization serialization);

}  // namespace accel::detail
