#include "state/job.hpp"

#include <ATen/Parallel.h>

#include <algorithm>

#include "base/cpu_quota.hpp"
#include "base/machine.hpp"
#include "base/process.hpp"
#include "base/report.hpp"
#include "comm/shm/shared_window_communicator.hpp"
#include "comm/traced_communicator.hpp"
#include "state/connection.hpp"
#include "state/devices.hpp"
#include "torch_internals/streams.hpp"

namespace accel::detail {
namespace {

// LibTorch gives every process all cores, whatever its quota, and threads that share them then run
// many times slower.
void share_cores(int ranks_on_host, const Environment& environment) {
  if (environment.contains("OMP_NUM_THREADS") || environment.contains("MKL_NUM_THREADS")) return;
  const int share = std::max(1, std::min(usable_cores(), machine_cores() / ranks_on_host));
  if (at::get_num_threads() > share) at::set_num_threads(share);
}

void take_gpu(AcceleratorState& state, const Settings& settings) {
  const int index = choose_gpu(settings.device, gpus()->count(), state.local_process_index);
  state.device = c10::Device(gpus()->type(), static_cast<c10::DeviceIndex>(index));
  select_device(state.device);
}

Job work_alone(const Settings& settings, const Environment& environment, bool on_gpus) {
  if (cpu_quota()) share_cores(1, environment);
  choose_mesh(settings.sharding, settings.model_parallel, {0});
  Job job;
  job.world = make_single_communicator();
  if (on_gpus) take_gpu(job.state, settings);
  return job;
}

Job work_together(const Settings& settings, const Environment& environment,
                  const StoreConnection& connection, bool on_gpus) {
  HostTransport& ranks = *connection.transport;
  set_reporting_rank(ranks.rank());
  ranks.require_same(
      fmt::format("Accelerator(), on {} with {}", on_gpus ? "GPUs" : "CPUs", settings.description),
      "Give all ranks the same options and kind of device.");
  const auto hosts = ranks.all_gather_number(ranks.host());
  const Mesh mesh = make_mesh(choose_mesh(settings.sharding, settings.model_parallel, hosts),
                              ranks.rank(), ranks.size());
  const auto replicated = on_gpus ? DistributedType::MULTI_GPU : DistributedType::MULTI_CPU;
  Job job;
  job.host = ranks.host();
  job.state.distributed_type = mesh.size(Axis::Shard) > 1 ? DistributedType::FSDP : replicated;
  job.state.num_processes = ranks.size();
  job.state.process_index = ranks.rank();
  job.state.local_process_index =
      static_cast<int>(std::count(hosts.begin(), hosts.begin() + ranks.rank(), ranks.host()));
  job.state.mesh = mesh;
  share_cores(static_cast<int>(std::ranges::count(hosts, ranks.host())), environment);

  job.world = settings.transport == Transport::Mpi
                  ? connection.transport
                  : make_shared_window_communicator(connection.transport, ranks.host());
  if (on_gpus) {
    take_gpu(job.state, settings);
    job.world = connect_gpus(job.world, connection.store, job.state.device, environment);
  } else if (connection.store && ranks.spans_hosts()) {
    OneTimeWarning()(
        "without MPI, CPU ranks on several hosts send all gradients through rank 0's store. For "
        "speed, launch with --mpirun_hostfile.");
  }
  job.world = make_traced_communicator(job.world);
  return job;
}

Groups make_groups(const Job& job) {
  using enum Axis;
  const Mesh& mesh = job.state.mesh;
  const auto along = [&](std::initializer_list<Axis> axes) {
    int members = 1;
    for (const Axis axis : axes) members *= mesh.size(axis);
    return members == job.world->size() ? job.world : split_along(*job.world, mesh, axes);
  };
  Groups groups;
  if (mesh.size(Shard) > 1 || job.shard_device != job.state.device) {
    groups.shard = split_along(*job.world, mesh, {Shard});
    groups.replicate = split_along(*job.world, mesh, {Replicate});
  }
  groups.batch = groups.gradient = groups.statistics = along({Replicate, Shard});
  groups.pipeline = along({Pipeline});
  groups.tensor = along({Tensor});
  groups.context = along({Context});
  const int copy_size = job.world->size() / mesh.data_size();
  for (const auto& ranks : {groups.context, groups.pipeline, groups.tensor}) {
    if (ranks->size() == copy_size) groups.model = ranks;
  }
  if (!groups.model) groups.model = along({Pipeline, Context, Tensor});
  return groups;
}

}  // namespace

std::shared_ptr<Communicator> split_along(Communicator& world, const Mesh& mesh,
                                          std::initializer_list<Axis> axes) {
  int color = 0;
  int members = 1;
  for (const Axis axis :
       {Axis::Pipeline, Axis::Replicate, Axis::Shard, Axis::Context, Axis::Tensor}) {
    if (std::ranges::count(axes, axis) > 0) {
      members *= mesh.size(axis);
    } else {
      color = (color * mesh.size(axis)) + mesh.coordinate(axis);
    }
  }
  return members == 1 ? make_single_communicator() : world.split(color);
}

Mesh mesh_of(const Mesh& own, int rank) {
  using enum Axis;
  return make_mesh({own.size(Pipeline), own.size(Replicate), own.size(Shard), own.size(Tensor),
                    own.size(Context)},
                   rank,
                   own.size(Pipeline) * own.data_size() * own.size(Context) * own.size(Tensor));
}

Job join_job(const Settings& settings, const Environment& environment,
             std::optional<int> lent_communicator) {
  set_reporting_rank(std::nullopt);
  reserve_standard_streams();
  const bool on_gpus = runs_on_gpus(settings.device, gpus());
  const auto connection = connect_hosts(settings, environment, lent_communicator, on_gpus);
  Job job = connection.transport && connection.transport->size() > 1
                ? work_together(settings, environment, connection, on_gpus)
                : work_alone(settings, environment, on_gpus);
  job.shard_device = settings.sharding.offloads ? c10::kCPU : job.state.device;
  job.groups = make_groups(job);
  job.state.mixed_precision = settings.mixed_precision;
  job.state.backend = job.world->transport();
  return job;
}

}  // namespace accel::detail
