// For programs that initialise MPI themselves. No other header of accel includes <mpi.h>.
#pragma once

#include <accel/accelerator.hpp>

#include <mpi.h>

namespace accel {

/// Makes an `Accelerator` train on the ranks of `communicator`, all of which must construct one:
///
///     accel::Accelerator accelerator(accel::borrow(trainers), options);
///
/// accel works on a duplicate, and never frees the communicator or finalises MPI.
inline detail::LentCommunicator borrow(MPI_Comm communicator) {
  int is_running = 0;
  MPI_Initialized(&is_running);
  if (is_running == 0) throw Error("accel: borrow() needs MPI to be running. Call MPI_Init first.");
  return detail::LentCommunicator(MPI_Comm_c2f(communicator));
}

}  // namespace accel
