// Starting and ending MPI in this process.
#pragma once

namespace accel::detail {

/// Whether accel or the host program has initialised MPI and not yet finalised it.
bool mpi_is_running();

/// Initialises MPI unless it is running, and in that case only, finalises it at exit.
void start_mpi();

}  // namespace accel::detail
