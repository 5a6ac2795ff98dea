// Which launcher started this process, going by its variables.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "base/environment.hpp"

namespace accel::detail {

/// The name of `accel launch` as a launcher, when it starts ranks without mpirun.
inline constexpr std::string_view own_launcher = "accel launch";
/// Names a job whose ranks meet in a store. The user or `accel launch` sets it.
inline constexpr const char* job_id_variable = "ACCEL_JOB_ID";
/// Names a temporary folder that one machine's ranks share, if `accel launch` started them itself.
inline constexpr const char* job_folder_variable = "ACCEL_JOB_FOLDER";

struct LaunchedAs {
  std::string_view launcher = "no launcher";
  /// Whether the launcher can connect ranks through MPI. torchrun cannot.
  bool serves_mpi = false;
  int rank = 0;
  int ranks = 1;
  /// Some launchers tell only MPI how many ranks there are. `ranks` is then 2 or more.
  bool knows_ranks = true;
  /// Whether the launcher says that all ranks are on this host.
  bool is_on_one_host = false;
  /// The launcher's name for the job, if it has one.
  std::string job{};

  /// Such as "torchrun started this process as rank 1 of 2".
  [[nodiscard]] std::string describe() const;
};

/// Finds this process's rank. Where launchers are nested, the innermost counts. Throws if the
/// variables are not numbers or contradict each other.
LaunchedAs discover_launch(const Environment& environment);

/// Makes this process the rank that its variables describe, so that an accel program which it
/// starts is a job of its own.
void claim_rank();

/// Removes what outer launchers say about this process, for the ranks of a new job. Slurm's
/// variables stay, since mpirun needs them.
void forget_launchers(Environment& environment);

/// A name for a job that has none, from its command line, its settings and its Slurm job.
std::string name_job(std::span<const std::string> command, const Environment& environment);

}  // namespace accel::detail
