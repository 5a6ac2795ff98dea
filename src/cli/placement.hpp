// How many ranks run where.
#pragma once

#include "cli/hostfile.hpp"
#include "config/config.hpp"

namespace accel::detail {

struct Placement {
  int64_t ranks = 1;
  int64_t machines = 1;
  /// From a hostfile, with each one's ranks as its slots. Without one, several machines are
  /// Slurm's.
  std::vector<Host> hosts{};
  /// False where srun runs the launcher on every machine, and another of them starts the job.
  bool leads = true;
};

/// Throws if the job cannot be started as one.
Placement place_ranks(const Config& config, const Environment& environment);

}  // namespace accel::detail
