#include "state/discovery.hpp"

#include <algorithm>
#include <array>
#include <filesystem>
#include <optional>
#include <utility>

#include "base/fingerprint.hpp"
#include "base/process_table.hpp"
#include "base/report.hpp"
#include "base/roll_call.hpp"
#include "base/text.hpp"
#include "base/variables.hpp"
#include "config/schema.hpp"

namespace accel::detail {
namespace {

struct Launcher {
  std::string_view name;
  std::string_view rank_variable;
  std::string_view size_variable{};
  std::string_view local_size_variable{};
  /// Differs between the launcher's jobs.
  std::string_view job_variable{};
  bool serves_mpi = true;
};

// If the parent processes do not show which launcher is the innermost, the order here breaks ties.
// A Slurm batch script has SLURM_PROCID and SLURM_NTASKS without being a rank, so only a step's
// size counts.
constexpr std::array launchers{
    Launcher{"Open MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
             "OMPI_COMM_WORLD_LOCAL_SIZE", "PMIX_NAMESPACE"},
    Launcher{"MVAPICH", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE"},
    Launcher{"MPICH or Intel MPI", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"},
    Launcher{own_launcher, "ACCEL_RANK", "ACCEL_RANKS", "LOCAL_WORLD_SIZE", job_id_variable, false},
    Launcher{"torchrun", "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID", false},
    Launcher{"Slurm", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "", "SLURM_STEP_ID"},
    Launcher{"a PMIx launcher", "PMIX_RANK", "", "", "PMIX_NAMESPACE"},
    Launcher{"MPICH's launcher with -pmi-port", "PMI_ID", "", "", "PMI_PORT"},
    Launcher{"a PMI launcher", "PMI_RANK"},
};

struct NestedLaunch {
  const Launcher* launcher;
  LaunchedAs place;
  /// How many of this process's ancestors have the same rank variables. The fewer, the further in.
  int64_t depth = 0;
};

int read_number(const Environment::value_type& variable) {
  const auto& [name, text] = variable;
  const auto number = parse_integer(text);
  if (!number || !std::in_range<int>(*number)) {
    fail("the variable {} is '{}', which is not a whole number. Correct or unset it.", name, text);
  }
  return static_cast<int>(*number);
}

std::optional<LaunchedAs> read_place(const Launcher& launcher, const Environment& environment) {
  const auto rank = environment.find(launcher.rank_variable);
  const auto size = environment.find(launcher.size_variable);
  const bool knows_ranks = !launcher.size_variable.empty();
  if (rank == environment.end() || (knows_ranks && size == environment.end())) return std::nullopt;
  LaunchedAs found{.launcher = launcher.name,
                   .serves_mpi = launcher.serves_mpi,
                   .rank = read_number(*rank),
                   .ranks = knows_ranks ? read_number(*size) : 2,
                   .knows_ranks = knows_ranks,
                   .job = variable_or_empty(environment, launcher.job_variable)};
  if (found.rank < 0) return std::nullopt;  // Scripts write -1 for "not distributed".
  if (knows_ranks && found.rank >= found.ranks) {
    fail("{}={} is not below {}={}. Correct or unset them.", rank->first, found.rank, size->first,
         found.ranks);
  }
  found.is_on_one_host =
      variable_or_empty(environment, launcher.local_size_variable) == std::to_string(found.ranks);
  return found;
}

std::vector<NestedLaunch> find_launches(const Environment& environment) {
  std::vector<NestedLaunch> found;
  for (const Launcher& launcher : launchers) {
    try {
      if (auto place = read_place(launcher, environment))
        found.push_back({.launcher = &launcher, .place = *std::move(place)});
    } catch (const Error&) {
      if (found.empty()) throw;  // Job scripts export all kinds of RANK beside mpirun.
    }
  }
  if (found.size() < 2) return found;
  const auto ancestors = ancestors_environments();
  for (NestedLaunch& launch : found) {
    const auto is_outside = [&](const Environment& ancestor) {
      const auto differs = [&](std::string_view name) {
        return variable_or_empty(ancestor, name) != variable_or_empty(environment, name);
      };
      return differs(launch.launcher->rank_variable) || differs(launch.launcher->size_variable);
    };
    launch.depth = std::ranges::find_if(ancestors, is_outside) - ancestors.begin();
  }
  return found;
}

}  // namespace

std::string LaunchedAs::describe() const {
  return fmt::format("{} started this process as rank {}{}", launcher, rank,
                     knows_ranks ? fmt::format(" of {}", ranks) : "");
}

LaunchedAs discover_launch(const Environment& environment) {
  const auto all = find_launches(environment);
  if (all.empty()) return {};
  const auto order = [&](const NestedLaunch& launch) {
    // mpirun and srun set PMIx's or PMI's variables beside their own, which say more.
    const bool is_repeated =
        !launch.place.knows_ranks && std::ranges::any_of(all, [&](const NestedLaunch& other) {
          return other.place.knows_ranks && other.place.serves_mpi && other.depth <= launch.depth;
        });
    // These two start ranks inside an srun or mpirun, whose variables their ranks inherit.
    const bool starts_inside = launch.place.launcher == own_launcher ||
                               (launch.place.launcher == "torchrun" && !launch.place.job.empty());
    return std::tuple(is_repeated, launch.depth, launch.place.ranks == 1, !starts_inside);
  };
  const LaunchedAs& inner = std::ranges::min_element(all, {}, order)->place;
  if (inner.launcher != "torchrun" || !inner.job.empty()) return inner;
  // Wrappers, accel's among them, copy their launcher's numbers to RANK and WORLD_SIZE.
  const auto agrees = [&](const NestedLaunch& launch) {
    return launch.place.rank == inner.rank && launch.place.ranks == inner.ranks;
  };
  return std::ranges::find_if(all, agrees)->place;
}

void claim_rank() {
  std::vector<std::vector<std::string>> groups{{roll_call_variable}, {job_folder_variable}};
  for (const Launcher& launcher : launchers) {
    auto& names = groups.emplace_back();
    for (const auto name :
         {launcher.rank_variable, launcher.size_variable, launcher.job_variable}) {
      if (!name.empty()) names.emplace_back(name);
    }
    // torchrun's jobs often have the same name.
    if (launcher.name == "torchrun") names.emplace_back("MASTER_PORT");
  }
  // A job of another size cannot have this one's mesh.
  for (const char* id :
       {"tp_size", "pp_size", "cp_size", "sp_size", "dp_shard_size", "dp_replicate_size"}) {
    groups.push_back({key_named(id).variable()});
  }
  claim_variables(groups);
}

void forget_launchers(Environment& environment) {
  for (const Launcher& launcher : launchers) {
    if (launcher.name == "Slurm") continue;
    for (const auto name : {launcher.rank_variable, launcher.size_variable}) {
      environment.erase(std::string(name));
    }
  }
  constexpr std::array prefixes{"OMPI_COMM_WORLD_", "PMIX_NAMESPACE", "PMIX_SERVER_",
                                "PRTE_LAUNCHED",    "TORCHELASTIC_",  job_folder_variable};
  std::erase_if(environment, [&](const auto& variable) {
    return std::ranges::any_of(
        prefixes, [&](const char* prefix) { return variable.first.starts_with(prefix); });
  });
}

std::string name_job(std::span<const std::string> command, const Environment& environment) {
  std::string text = variable_or_empty(environment, "SLURM_JOB_ID");
  for (size_t index = 0; index < command.size(); ++index) {
    const std::string& word = command[index];
    // torch.distributed.launch adds this, and the program may lie elsewhere on each machine.
    if (word.starts_with("--local-rank=") || word.starts_with("--local_rank=")) continue;
    text += '\0' + (index == 0 ? std::filesystem::path(word).filename().string() : word);
  }
  for (const Key& key : all_keys()) {
    if (!key.row->reaches_ranks || key.id == "gpu_ids" || key.id.starts_with("log")) continue;
    const auto found = environment.find(key.variable());
    if (found != environment.end()) text += '\0' + found->first + '=' + found->second;
  }
  return fmt::format("{:016x}", static_cast<uint64_t>(text_fingerprint(text)));
}

}  // namespace accel::detail
