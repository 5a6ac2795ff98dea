// The numbered checkpoints of a project.
#pragma once

#include <set>

#include "formats/files.hpp"

namespace accel::detail {

inline constexpr std::string_view numbered_prefix = "checkpoint_";

Path checkpoints_in(const Path& project);
Path numbered_folder(const Path& checkpoints, int64_t number);

/// The number of every entry that is named checkpoint_N, whatever it holds.
std::set<int64_t> numbers_in(const Path& checkpoints);

/// Removes a run's old checkpoints, where `line` is the run's `Manifest::line`. It keeps the
/// `limit` newest that are not `damaged`, and any intact one with a lesser `Flaw` than all newer
/// ones. It removes only files that a manifest lists.
void prune(const Path& checkpoints, const std::string& line, int64_t limit,
           const std::set<int64_t>& damaged);

}  // namespace accel::detail
