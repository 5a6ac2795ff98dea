#include "cli/placement.hpp"

#include "base/build.hpp"
#include "base/integers.hpp"
#include "base/machine.hpp"
#include "base/report.hpp"
#include "base/text.hpp"
#include "base/variables.hpp"
#include "cli/gpu_list.hpp"
#include "state/discovery.hpp"

namespace accel::detail {
namespace {

// The machines of the Slurm step or allocation, or 0 outside one.
int64_t slurm_machines(const Environment& environment) {
  return integer_variable(environment, "SLURM_STEP_NUM_NODES")
      .value_or(integer_variable(environment, "SLURM_JOB_NUM_NODES").value_or(0));
}

// The copies of this launcher that srun started, or 0. A batch script has SLURM_PROCID as well.
int64_t slurm_tasks(const Environment& environment) {
  if (!environment.contains("SLURM_PROCID")) return 0;
  return integer_variable(environment, "SLURM_STEP_NUM_TASKS").value_or(0);
}

int64_t count_machines(const Config& config, const std::vector<Host>& hosts, int64_t allocated) {
  const int64_t available = hosts.empty() ? std::max<int64_t>(allocated, 1) : std::ssize(hosts);
  const Value* asked = config.find("num_machines");
  if (asked == nullptr) return available;
  const int64_t machines = config.integer("num_machines");
  if (machines <= available) return machines;
  // A script may start each machine's launcher with its own `srun -N1`.
  if (hosts.empty() && allocated <= 1 && config.find("main_process_ip") != nullptr) return machines;
  if (hosts.empty() && allocated <= 1) {
    fail(
        "{} asks for {} machines. Name them with --mpirun_hostfile, run inside a Slurm allocation "
        "that large, or run accel launch on each with --main_process_ip and --machine_rank.",
        asked->origin.place, machines);
  }
  fail("{} asks for {} machines, but the {} has {}", asked->origin.place, machines,
       hosts.empty() ? "Slurm allocation" : "hostfile", available);
}

// All machines are taken to be like this one.
int64_t ranks_per_machine(const Config& config, const Environment& environment) {
  const Value& asked = *config.find("nproc_per_node");
  if (const auto count = parse_integer(asked.text)) return *count;
  const bool may_use_gpus = built_with_cuda() && config.text("device") != "cpu";
  if (asked.text == "cpu" || (asked.text == "auto" && !may_use_gpus)) return usable_cores();
  const int64_t chosen = std::ssize(split(config.text("gpu_ids"), ','));
  if (const int64_t gpus = chosen > 0 ? chosen : count_visible_gpus(environment); gpus > 0) {
    return gpus;
  }
  if (asked.text == "auto") return usable_cores();
  fail("{} asks for a rank per GPU, but none is visible. See nvidia-smi and CUDA_VISIBLE_DEVICES.",
       asked.origin.place);
}

// For a job whose config and hostfile give no number of ranks.
int64_t default_ranks_per_machine(const Config& config, const Environment& environment) {
  const Value* type = config.find("distributed_type");
  if (type == nullptr || type->text == "NO") return 1;
  const int64_t gpus = config.text("device") == "cpu" ? 0 : count_visible_gpus(environment);
  if (gpus > 0 || type->origin.level == Level::Implied) return std::max<int64_t>(gpus, 1);
  fail(
      "{} is {}, but nothing says on how many ranks, and there are no GPUs to count. Add "
      "--num_processes N.",
      type->origin.place, type->text);
}

// The ranks over all machines, or 0 if the config does not say.
int64_t ranks_asked_for(const Config& config, const Environment& environment, int64_t machines) {
  const Value* total = config.find("num_processes");
  const Value* each = config.find("nproc_per_node");
  const int64_t ranks = config.integer("num_processes");
  if (total == nullptr && each == nullptr)
    return std::ssize(split(config.text("gpu_ids"), ',')) * machines;
  if (each == nullptr || (total != nullptr && total->origin.level > each->origin.level)) {
    return ranks;
  }
  const int64_t product = ranks_per_machine(config, environment) * machines;
  if (total != nullptr && total->origin.level == each->origin.level && ranks != product) {
    fail("{} asks for {} ranks, but {} for {}. Keep one of them.", total->origin.place, ranks,
         each->origin.place, product);
  }
  return product;
}

Starter choose_starter(const Config& config, const Placement& placement, bool is_allocated) {
  const bool has_mpirun = !std::string_view(ACCEL_OPEN_MPI).empty();
  const std::string transport = config.text("transport");
  const bool is_reachable = placement.machines == 1 || !placement.hosts.empty() || is_allocated;
  if (has_mpirun && transport != "store" && is_reachable) return Starter::Mpirun;
  if (!placement.hosts.empty() || transport == "mpi") {
    fail("{} needs {}",
         config.find(transport == "mpi" ? "transport" : "mpirun_config.hostfile")->origin.place,
         has_mpirun
             ? "mpirun to start the ranks: a hostfile or Slurm, and a transport other than store"
             : "an accel that was built with Open MPI");
  }
  if (placement.machines > 1 && config.find("main_process_ip") == nullptr) {
    fail("a job on {} machines needs --main_process_ip, where the launchers' ranks meet",
         placement.machines);
  }
  if (const int64_t port = config.integer("main_process_port");
      placement.machines > 1 && (port < 1 || port > 65535)) {
    fail("{} is {}, but several machines need a fixed port from 1 to 65535",
         config.find("main_process_port")->origin.place, port);
  }
  return Starter::Own;
}

// srun and Kubeflow start one launcher per machine. Their variables look like those of a rank.
void require_no_other_launcher(Environment environment) {
  if (!environment.contains("TORCHELASTIC_RUN_ID")) {
    environment.erase("RANK");
    environment.erase("WORLD_SIZE");
  }
  if (const int64_t tasks = slurm_tasks(environment); tasks > 0) {
    const bool is_slurms_pmi = integer_variable(environment, "PMI_SIZE").value_or(tasks) == tasks;
    std::erase_if(environment, [&](const auto& variable) {
      return variable.first.starts_with("SLURM_") ||
             (is_slurms_pmi && variable.first.starts_with("PMI"));
    });
  }
  const LaunchedAs outer = discover_launch(environment);
  if (outer.rank > 0 || (outer.ranks > 1 && outer.serves_mpi)) {
    fail(
        "{} started accel launch as rank {} of {}, so the job would run {} times. Use one "
        "launcher.",
        outer.launcher, outer.rank, outer.ranks, outer.ranks);
  }
}

struct MachineNumber {
  int64_t number = 0;
  std::string place{};
  /// Whether the number was given to this machine alone, and not by a file that all may share.
  bool is_own = false;
};

// A shared file says 0 on every machine, and so does a flag that a batch script has expanded.
MachineNumber own_machine(const Config& config, const Environment& environment, int64_t machines) {
  const Value* given = config.find("machine_rank");
  MachineNumber stated;
  if (given != nullptr) {
    stated = {.number = config.integer("machine_rank"),
              .place = given->origin.place,
              .is_own = given->origin.level != Level::File};
  }
  const auto from = [&](const char* name) {
    return MachineNumber{.number = integer_variable(environment, name).value_or(0),
                         .place = fmt::format("the variable {}", name),
                         .is_own = true};
  };
  if (slurm_tasks(environment) > 1) {
    stated.is_own = true;
    const bool is_chosen = stated.number > 0 && given->origin.level != Level::Variable;
    return is_chosen ? stated : from("SLURM_PROCID");
  }
  const bool has_rank = integer_variable(environment, "RANK").value_or(-1) >= 0 &&
                        (machines > 1 || environment.contains("WORLD_SIZE"));
  return has_rank && !stated.is_own && stated.number == 0 ? from("RANK") : stated;
}

// Under srun, Accelerate's scripts run one launcher per machine.
bool leads_the_job(const Environment& environment, const Placement& placement,
                   const MachineNumber& machine) {
  const int64_t tasks = slurm_tasks(environment);
  if (tasks > 1 && tasks != placement.machines) {
    fail(
        "srun started {} copies of accel launch for a job on {} machine(s). Start one per machine, "
        "with --ntasks-per-node=1, or start the program itself with srun --mpi=pmix.",
        tasks, placement.machines);
  }
  if (machine.number >= placement.machines) {
    fail("{} makes this machine {}, but the job has {}, numbered from 0. Give --num_machines.",
         machine.place, machine.number, placement.machines);
  }
  if (placement.starter == Starter::Own) return true;
  if (tasks > 1) return integer_variable(environment, "SLURM_PROCID") == 0;
  if (machine.number > 0) {
    fail("{} is not 0. Run accel launch only on machine 0, which starts the ranks of all machines.",
         machine.place);
  }
  return true;
}

}  // namespace

Placement place_ranks(const Config& config, const Environment& environment) {
  Placement placement;
  if (const Value* file = config.find("mpirun_config.hostfile")) {
    placement.hosts = read_hostfile(file->text);
  }
  placement.machines = count_machines(config, placement.hosts, slurm_machines(environment));
  placement.starter =
      choose_starter(config, placement, slurm_machines(environment) >= placement.machines);
  require_no_other_launcher(environment);
  const auto machine = own_machine(config, environment, placement.machines);
  placement.leads = leads_the_job(environment, placement, machine);
  const int64_t asked = ranks_asked_for(config, environment, placement.machines);
  if (asked > 0 && config.find("num_machines") == nullptr) {
    placement.machines = std::min(placement.machines, asked);
  }
  if (!placement.hosts.empty()) placement.hosts.resize(placement.machines);
  int64_t slots = 0;
  for (const Host& host : placement.hosts) slots += host.slots;

  placement.ranks = asked > 0 ? asked : slots;
  if (placement.ranks == 0) {
    placement.ranks = default_ranks_per_machine(config, environment) * placement.machines;
  }
  if (placement.ranks < placement.machines) {
    fail("{} rank(s) cannot fill {} machines. Add --num_machines {}.", placement.ranks,
         placement.machines, placement.ranks);
  }
  if (const int64_t replicas = config.integer("dp_replicate_size");
      placement.ranks % replicas != 0) {
    fail("{} asks for {} replicas, but the job has {} rank(s)",
         config.find("dp_replicate_size")->origin.place, replicas, placement.ranks);
  }
  // With fewer ranks than srun has tasks, the last tasks have none to start.
  if (machine.number >= placement.machines) placement.leads = false;
  if (placement.ranks == 1 && placement.hosts.empty()) placement.starter = Starter::None;
  if (placement.starter == Starter::Own) {
    placement.needs_rendezvous =
        placement.machines > 1 && !machine.is_own && config.text("rdzv_backend") != "static";
    placement.own_ranks = even_part(placement.ranks, placement.machines,
                                    placement.needs_rendezvous ? 0 : machine.number);
  }
  if (placement.ranks == slots && config.find("nproc_per_node") == nullptr) return placement;
  for (int64_t index = 0; Host& host : placement.hosts) {
    host.slots = even_part(placement.ranks, placement.machines, index++).size();
  }
  return placement;
}

}  // namespace accel::detail
