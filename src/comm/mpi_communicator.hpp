#pragma once

#include <memory>
#include <optional>

#include "base/waiting.hpp"
#include "comm/communicator.hpp"

namespace accel::detail {

/// The plain MPI transport.
class MpiTransport : public Communicator {
 public:
  using Communicator::Communicator;

  /// The lowest rank of this group that runs on this rank's host.
  [[nodiscard]] virtual int host() const = 0;
  [[nodiscard]] virtual Seconds timeout() const = 0;
  /// Lets MPI advance this process's pending messages.
  virtual void make_progress() = 0;
  virtual std::shared_ptr<MpiTransport> split_mpi(int color) = 0;

  std::shared_ptr<Communicator> split(int color) final { return split_mpi(color); }
};

/// Connects the ranks of an MPI communicator, given as its Fortran handle, or of `MPI_COMM_WORLD`.
/// It works on a duplicate, so its messages never meet the host program's. MPI must be running.
std::shared_ptr<MpiTransport> make_mpi_communicator(std::optional<int> handle, Seconds timeout);

}  // namespace accel::detail
