#include "cli/placement.hpp"

#include "base/integers.hpp"
#include "base/report.hpp"
#include "base/text.hpp"
#include "state/discovery.hpp"

namespace accel::detail {
namespace {

// 0 outside an allocation.
int64_t slurm_machines(const Environment& environment) {
  for (const char* name : {"SLURM_STEP_NUM_NODES", "SLURM_JOB_NUM_NODES"}) {
    if (const auto found = environment.find(name); found != environment.end()) {
      return parse_integer(found->second).value_or(0);
    }
  }
  return 0;
}

int64_t count_machines(const Config& config, const std::vector<Host>& hosts, int64_t allocated) {
  const int64_t available = hosts.empty() ? std::max<int64_t>(allocated, 1) : std::ssize(hosts);
  const Value* asked = config.find("num_machines");
  if (asked == nullptr) return available;
  const int64_t machines = config.integer("num_machines");
  if (machines <= available) return machines;
  if (hosts.empty() && allocated == 0) {
    if (config.find("main_process_ip") != nullptr) return machines;
    fail(
        "{} asks for {} machines. Name them with --mpirun_hostfile, run inside a Slurm allocation, "
        "or run accel launch on each with --main_process_ip and --machine_rank.",
        asked->origin.place, machines);
  }
  fail("{} asks for {} machines, but the {} has {}", asked->origin.place, machines,
       hosts.empty() ? "Slurm allocation" : "hostfile", available);
}

// 0 if the config does not say.
int64_t ranks_asked_for(const Config& config, int64_t machines) {
  const Value* total = config.find("num_processes");
  const Value* each = config.find("nproc_per_node");
  const int64_t ranks = config.integer("num_processes");
  if (total == nullptr && each == nullptr)
    return std::ssize(split(config.text("gpu_ids"), ',')) * machines;
  if (each == nullptr || (total != nullptr && total->origin.level > each->origin.level)) {
    return ranks;
  }
  const int64_t product = config.integer("nproc_per_node") * machines;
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

// Under srun, a task's number stands in.
int64_t own_machine(const Config& config, const Environment& environment, int64_t machines) {
  const bool is_set = config.integer("machine_rank") > 0;
  const int64_t machine =
      is_set ? config.integer("machine_rank") : discover_launch(environment).rank;
  if (machine >= machines)
    fail("this is machine {} of {}, but they are numbered from 0", machine, machines);
  return machine;
}

// Under srun, Accelerate's scripts run one launcher per machine.
bool leads_the_job(const Config& config, const Environment& environment,
                   const Placement& placement) {
  const int64_t machines = placement.machines;
  const bool each_leads = placement.starter == Starter::Own;
  const LaunchedAs outer = discover_launch(environment);
  if (outer.ranks > 1 && outer.launcher == "Slurm") {
    if (outer.ranks == machines) return each_leads || outer.rank == 0;
    fail(
        "srun started {} copies of accel launch for a job on {} machine(s). Start one per machine, "
        "with --ntasks-per-node=1, or start the program itself with srun --mpi=pmix.",
        outer.ranks, machines);
  }
  if (outer.rank > 0 || (outer.ranks > 1 && outer.serves_mpi)) {
    fail(
        "{} started accel launch as rank {} of {}, so the job would run {} times. Use one "
        "launcher.",
        outer.launcher, outer.rank, outer.ranks, outer.ranks);
  }
  if (!each_leads && config.integer("machine_rank") > 0) {
    fail("{} is not 0. Run accel launch only on machine 0, which starts the ranks of all machines.",
         config.find("machine_rank")->origin.place);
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
  placement.starter = choose_starter(config, placement, slurm_machines(environment) > 0);
  placement.leads = leads_the_job(config, environment, placement);
  const int64_t asked = ranks_asked_for(config, placement.machines);
  if (asked > 0 && config.find("num_machines") == nullptr) {
    placement.machines = std::min(placement.machines, asked);
  }
  if (!placement.hosts.empty()) placement.hosts.resize(placement.machines);
  int64_t slots = 0;
  for (const Host& host : placement.hosts) slots += host.slots;

  placement.ranks = asked > 0 ? asked : std::max(slots, placement.machines);
  const std::string type = config.text("distributed_type");
  if (asked == 0 && slots == 0 && !type.empty() && type != "NO") {
    fail("{} is {}, but nothing says on how many ranks. Add --num_processes N.",
         config.find("distributed_type")->origin.place, type);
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
  if (placement.ranks == 1 && placement.hosts.empty()) placement.starter = Starter::None;
  if (placement.starter == Starter::Own) {
    placement.own_ranks = even_part(placement.ranks, placement.machines,
                                    own_machine(config, environment, placement.machines));
  }
  if (placement.ranks == slots && config.find("nproc_per_node") == nullptr) return placement;
  for (int64_t index = 0; Host& host : placement.hosts) {
    host.slots = even_part(placement.ranks, placement.machines, index++).size();
  }
  return placement;
}

}  // namespace accel::detail
