#include "state/discovery.hpp"

#include <array>
#include <charconv>

#include "base/report.hpp"

namespace accel::detail {
namespace {

struct Launcher {
  std::string_view name;
  std::string_view rank_variable;
  std::string_view size_variable;
  bool serves_mpi;
};

// An inner launcher comes before those that may have started it. torchrun's names are the
// exception: they are so common that job scripts export them beside mpirun. A Slurm batch script
// has SLURM_PROCID and SLURM_NTASKS without being a rank, so only a step's size counts.
constexpr std::array launchers{
    Launcher{"Open MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", true},
    Launcher{"MVAPICH", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", true},
    Launcher{"MPICH or Intel MPI", "PMI_RANK", "PMI_SIZE", true},
    Launcher{own_launcher, "ACCEL_RANK", "ACCEL_RANKS", false},
    Launcher{"torchrun", "RANK", "WORLD_SIZE", false},
    Launcher{"Slurm", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", true},
};

int read_number(const Environment::value_type& variable) {
  const auto& [name, text] = variable;
  int number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size()) {
    fail("the variable {} is '{}', which is not a whole number. Correct or unset it.", name, text);
  }
  return number;
}

}  // namespace

LaunchedAs discover_launch(const Environment& environment) {
  for (const Launcher& launcher : launchers) {
    const auto rank = environment.find(launcher.rank_variable);
    const auto size = environment.find(launcher.size_variable);
    if (rank == environment.end() || size == environment.end()) continue;
    const LaunchedAs found{.launcher = launcher.name,
                           .serves_mpi = launcher.serves_mpi,
                           .rank = read_number(*rank),
                           .ranks = read_number(*size)};
    if (found.rank < 0) continue;  // Scripts write -1 for "not distributed".
    if (found.rank >= found.ranks) {
      fail("{}={} is not below {}={}. Correct or unset them.", rank->first, found.rank, size->first,
           found.ranks);
    }
    return found;
  }
  return {};
}

}  // namespace accel::detail
