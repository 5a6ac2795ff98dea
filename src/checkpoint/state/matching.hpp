// Which of a saved optimizer's states belongs to which of the program's weights.
#pragma once

#include "checkpoint/state/weights.hpp"

namespace accel::detail {

struct MatchedState {
  const StateTensor* weight = nullptr;
  /// Null if the weight has none yet.
  const Datum* state = nullptr;
  /// The weight's name in the checkpoint.
  std::string name;
};

/// `saved` is Python's state dict, with as many groups. Weights are matched by name, or if it has
/// no names by shape and position. Throws an error that begins with `subject` if that leaves doubt.
std::vector<std::vector<MatchedState>> match_groups(
    std::span<const std::vector<StateTensor>> groups, const Datum& saved, std::string_view subject,
    Differences& differences);

}  // namespace accel::detail
