// The messages for a wait that fails.
#pragma once

#include <string>
#include <vector>

#include "base/waiting.hpp"
#include "comm/watch/board.hpp"

namespace accel::detail {

/// "  ranks 0-2: first\n  rank 3: second\n". Ranks with one text share a line.
std::string lines_by_rank(const std::map<int, std::string>& texts);

/// What the ranks were doing when a wait timed out.
struct Survey {
  /// What this rank waits in, and the last collective at which all ranks arrived.
  std::string waiting_in;
  std::string last_meeting{};
  /// All other ranks, or none if they cannot be asked.
  std::vector<int> others{};
  Reports reports{};
};

std::string explain_timeout(Seconds timeout, const Survey& survey);
std::string explain_departure(int rank, const Report& report, std::string_view waiting_in);

}  // namespace accel::detail
