#include "state/job.hpp"

#include <ATen/Parallel.h>

#include <algorithm>

#include "base/machine.hpp"
#include "base/report.hpp"
#include "comm/shared_window_communicator.hpp"
#include "comm/traced_communicator.hpp"
#include "state/connection.hpp"
#include "state/devices.hpp"
#include "torch_internals/streams.hpp"

namespace accel::detail {
namespace {

// LibTorch gives every process all cores, and ranks that share them then run many times slower.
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

Job work_alone(const Settings& settings, bool on_gpus) {
  choose_shard_size(settings.sharding, {0});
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
  const int shards = choose_shard_size(settings.sharding, hosts);
  const auto replicated = on_gpus ? DistributedType::MULTI_GPU : DistributedType::MULTI_CPU;
  Job job;
  job.host = ranks.host();
  job.state.distributed_type = shards > 1 ? DistributedType::FSDP : replicated;
  job.state.num_processes = ranks.size();
  job.state.process_index = ranks.rank();
  job.state.local_process_index =
      static_cast<int>(std::count(hosts.begin(), hosts.begin() + ranks.rank(), ranks.host()));
  job.state.mesh = Mesh({1, ranks.size() / shards, shards, 1}, ranks.rank(), ranks.size());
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

}  // namespace

Job join_job(const Settings& settings, const Environment& environment,
             std::optional<int> lent_communicator) {
  set_reporting_rank(std::nullopt);
  const bool on_gpus = runs_on_gpus(settings.device, gpus());
  const auto connection = connect_hosts(settings, environment, lent_communicator, on_gpus);
  Job job = connection.transport && connection.transport->size() > 1
                ? work_together(settings, environment, connection, on_gpus)
                : work_alone(settings, on_gpus);
  const Mesh& mesh = job.state.mesh;
  job.shard_device = settings.sharding.offloads ? c10::kCPU : job.state.device;
  if (mesh.size(Axis::Shard) > 1 || job.shard_device != job.state.device) {
    const auto neighbours = [&](Axis along, Axis other) {
      return mesh.size(along) == 1 ? make_single_communicator()
                                   : job.world->split(mesh.coordinate(other));
    };
    job.shard_ranks = neighbours(Axis::Shard, Axis::Replicate);
    job.replicate_ranks = neighbours(Axis::Replicate, Axis::Shard);
  }
  job.state.mixed_precision = settings.mixed_precision;
  job.state.backend = job.world->transport();
  return job;
}

}  // namespace accel::detail
