// How many ranks run where.
#pragma once

#include "base/integers.hpp"
#include "cli/hostfile.hpp"
#include "config/config.hpp"

namespace accel::detail {

enum class Starter : std::uint8_t {
  None,    ///< The job is one process on this machine.
  Mpirun,  ///< mpirun starts the ranks of all machines.
  Own,     ///< Each machine's launcher starts that machine's ranks, which meet in a store.
};

struct Placement {
  Starter starter = Starter::Mpirun;
  /// This machine's ranks. Set only for `Starter::Own`.
  Range own_ranks{};
  int64_t ranks = 1;
  int64_t machines = 1;
  /// The hostfile's hosts, each with its number of ranks as `slots`. Empty without a hostfile.
  std::vector<Host> hosts{};
  /// False where srun runs the launcher on every machine, and another of them starts the job.
  bool leads = true;
  /// The launchers have yet to number their machines. Until then, `own_ranks` is machine 0's.
  bool needs_rendezvous = false;
};

/// Throws if the counts contradict each other, or no launcher can reach all machines.
Placement place_ranks(const Config& config, const Environment& environment);

}  // namespace accel::detail
