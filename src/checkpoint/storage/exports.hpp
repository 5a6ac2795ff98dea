// Opening a model's weights wherever they are saved, and deciding which files a save may replace.
#pragma once

#include "checkpoint/storage/stored_checkpoint.hpp"

namespace accel::detail {

struct StoredModel {
  /// Takes a weight file, an index, a folder with either, or a checkpoint, of which it takes the
  /// first model. Reads only headers. `entry` is as in `LoadModelOptions`.
  explicit StoredModel(const Path& path, std::string_view entry = {});

  /// Set if the path is one of accel's checkpoints.
  std::optional<StoredCheckpoint> checkpoint;
  StoredTensors tensors;
  /// Verifies the files that hold the tensors, as far as they have checksums.
  std::vector<Check> checks;
};

/// Returns the files of an earlier export in the stage's target. Throws if the new `files` would
/// damage a checkpoint there, or if loading the folder afterwards would give other weights.
std::set<std::string> replaced_by_export(const Stage& stage, std::span<const ListedFile> files,
                                         Serialization serialization);

/// Returns the files of an earlier checkpoint in `target`. Throws if `next` would overwrite any
/// other file, or if it has NaN or infinite values that the earlier checkpoint lacks.
std::set<std::string> replaced_by_checkpoint(const Path& target, const Manifest& next);

}  // namespace accel::detail
