#pragma once

#include <memory>

#include "comm/store/store.hpp"
#include "comm/watch/board.hpp"

namespace accel::detail {

/// A board on which a rank that is silent for longer than `patience` counts as lost. With a
/// launcher per machine, nothing else tells one machine that a rank on another was killed.
std::unique_ptr<Board> make_store_board(Store store, int rank, int ranks, Seconds patience);

/// Makes the rank that serves the store wait, at its exit, for the ranks that still use the board.
void outlast_other_ranks(Store store, int ranks, Seconds patience);

/// Whether a rank has left the board whose keys begin with `prefix`, or is lost.
bool has_departures(c10d::Store& store, const std::string& prefix);

}  // namespace accel::detail
