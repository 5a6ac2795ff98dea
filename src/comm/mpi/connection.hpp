// Connecting ranks through MPI. In a build without it, `absent.cpp` stands in.
#pragma once

#include <memory>
#include <optional>

#include "comm/host_transport.hpp"

namespace accel::detail {

/// Whether accel or the host program has initialised MPI and not yet finalised it.
bool mpi_is_running();

/// Initialises MPI unless it is running, and in that case only, finalises it at exit.
void start_mpi();

/// Connects the ranks of an MPI communicator, given as its Fortran handle, or of `MPI_COMM_WORLD`,
/// and gives the watch a board. It works on duplicates, so its messages never meet the host
/// program's. MPI must be running.
std::shared_ptr<HostTransport> connect_mpi(std::optional<int> handle,
                                           const std::shared_ptr<Watch>& watch);

}  // namespace accel::detail
