// The numbered checkpoints of a project.
#pragma once

#include <optional>
#include <set>

#include "formats/files.hpp"

namespace accel::detail {

inline constexpr std::string_view numbered_prefix = "checkpoint_";

Path checkpoints_in(const Path& project);
Path numbered_folder(const Path& checkpoints, int64_t number);

/// Of all entries with such a name, whatever they hold.
std::set<int64_t> numbers_in(const Path& checkpoints);

/// Removes the checkpoints of one `line` beyond the `limit` newest that are not `damaged`. One that
/// is whole and has a lesser flaw than all newer ones stays too. It removes only files that a
/// manifest lists.
void prune(const Path& checkpoints, const std::string& line, int64_t limit,
           const std::set<int64_t>& damaged);

}  // namespace accel::detail
