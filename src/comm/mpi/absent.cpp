#include <accel/capabilities.hpp>

#include "base/report.hpp"
#include "comm/mpi/connection.hpp"

bool accel::is_mpi_available() { return false; }

namespace accel::detail {

bool mpi_is_running() { return false; }

void start_mpi() { fail("this accel was built without MPI. Set the transport to auto."); }

std::shared_ptr<HostTransport> connect_mpi(std::optional<int> /*handle*/,
                                           const std::shared_ptr<Watch>& /*watch*/) {
  fail("this accel was built without MPI");
}

}  // namespace accel::detail
