// Which launcher started this process, going by its variables.
#pragma once

#include <string_view>

#include "base/environment.hpp"

namespace accel::detail {

/// `accel launch`, where it starts ranks without mpirun.
inline constexpr std::string_view own_launcher = "accel launch";

struct LaunchedAs {
  std::string_view launcher = "no launcher";
  /// Whether the launcher can connect ranks through MPI. torchrun cannot.
  bool serves_mpi = false;
  int rank = 0;
  int ranks = 1;
};

/// Throws if the variables are not numbers or contradict each other.
LaunchedAs discover_launch(const Environment& environment);

}  // namespace accel::detail
