#pragma once

#include <mpi.h>

#include <memory>

#include "comm/watch/board.hpp"

namespace accel::detail {

bool mpi_allows_threads();

/// Collective. A board for the ranks of `parent`. It never reports a rank as lost, since every
/// launcher of MPI ends the job when a rank dies.
std::unique_ptr<Board> make_mpi_board(MPI_Comm parent);

}  // namespace accel::detail
