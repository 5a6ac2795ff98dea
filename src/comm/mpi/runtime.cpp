#include "comm/mpi/connection.hpp"

#include <accel/capabilities.hpp>

#include <mpi.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>

#include "base/report.hpp"
#include "base/waiting.hpp"

bool accel::is_mpi_available() { return true; }

namespace accel::detail {
namespace {

// Carries only the barrier at exit, which must not be matched with any other collective.
MPI_Comm exit_communicator = MPI_COMM_NULL;
// A child of fork() has the exit handler, but is no rank.
pid_t mpi_process = 0;

// MPI_Finalize waits for all ranks. A rank that is failing gives the others a moment to get here,
// so that their last output is not cut off, and otherwise leaves without it: the launcher then ends
// the job, where waiting would hang it.
void finalize_at_exit(int status, void* /*argument*/) {
  if (getpid() != mpi_process || !mpi_is_running()) return;
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Ibarrier(exit_communicator, &request);
  const auto all_here = [&] {
    int done = 0;
    MPI_Test(&request, &done, MPI_STATUS_IGNORE);
    return done != 0;
  };
  if (wait_until(all_here, status == 0 ? Seconds::max() : Seconds(2)) == WaitResult::Ready) {
    MPI_Finalize();
  }
}

}  // namespace

bool mpi_is_running() {
  int initialized = 0;
  int finalized = 0;
  MPI_Initialized(&initialized);
  MPI_Finalized(&finalized);
  return initialized != 0 && finalized == 0;
}

void start_mpi() {
  if (mpi_is_running()) return;
  int finalized = 0;
  MPI_Finalized(&finalized);
  if (finalized != 0) {
    fail(
        "MPI has been finalised and cannot start again. Create the Accelerator before "
        "MPI_Finalize().");
  }
  int provided = 0;
  // Open MPI's backtrace after abort() would bury the message of an exception or an assertion.
  struct sigaction on_abort{};
  sigaction(SIGABRT, nullptr, &on_abort);
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &provided);
  sigaction(SIGABRT, &on_abort, nullptr);
  mpi_process = getpid();
  MPI_Comm_dup(MPI_COMM_WORLD, &exit_communicator);
  on_exit(finalize_at_exit, nullptr);
}

}  // namespace accel::detail
