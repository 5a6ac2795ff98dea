// A model's weights on their own, whichever call saved them, and what a save may replace.
#pragma once

#include "checkpoint/storage/stored_checkpoint.hpp"

namespace accel::detail {

struct StoredModel {
  /// Takes a weight file, an index, a folder with either, or a checkpoint, of which it takes the
  /// first model. Reads only headers. `entry` is as in `LoadModelOptions`.
  explicit StoredModel(const Path& path, std::string_view entry = {});

  /// Set if it is one of accel's.
  std::optional<StoredCheckpoint> checkpoint;
  StoredTensors tensors;
  /// Of the files that hold the tensors, as far as they have checksums.
  std::vector<Check> checks;
};

/// The files of an earlier export to the stage's target. Throws if the new `files` would damage a
/// checkpoint there, or if loading the folder would then give other weights than theirs.
std::set<std::string> replaced_by_export(const Stage& stage, std::span<const ListedFile> files,
                                         Serialization serialization);

/// The files of an earlier checkpoint in `target`. Throws if `next` would overwrite any other file,
/// or if it has diverged and the earlier one had not.
std::set<std::string> replaced_by_checkpoint(const Path& target, const Manifest& next);

}  // namespace accel::detail
