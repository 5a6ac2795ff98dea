#include "state/job.hpp"

#include <ATen/Parallel.h>

#include <algorithm>

#include "base/machine.hpp"
#include "base/report.hpp"
#include "comm/mpi_communicator.hpp"
#include "comm/mpi_runtime.hpp"
#include "comm/shared_window_communicator.hpp"
#include "state/discovery.hpp"

namespace accel::detail {
namespace {

// Null for a process on its own.
std::shared_ptr<MpiTransport> connect(const Settings& settings, const Environment& environment,
                                      std::optional<int> lent_communicator) {
  if (lent_communicator) {
    if (!mpi_is_running())
      fail("a communicator was lent, but MPI is not running. Call MPI_Init().");
    return make_mpi_communicator(lent_communicator, settings.timeout);
  }
  const LaunchedAs launch = discover_launch(environment);
  if (launch.ranks == 1 && !mpi_is_running()) return nullptr;

  const auto remedy =
      fmt::format("Start the job with: accel launch --num_processes {} PROGRAM", launch.ranks);
  if (!launch.serves_mpi && !mpi_is_running()) {
    fail("{} started this process as rank {} of {}, but CPU ranks connect through MPI. {}",
         launch.launcher, launch.rank, launch.ranks, remedy);
  }
  start_mpi();
  auto mpi = make_mpi_communicator(std::nullopt, settings.timeout);
  if (mpi->size() < launch.ranks) {
    fail(
        "{} started this process as rank {} of {}, but MPI connects only {}: that launcher does "
        "not match the MPI library that accel was built with. {} (under Slurm, try srun "
        "--mpi=pmix)",
        launch.launcher, launch.rank, launch.ranks, mpi->size(), remedy);
  }
  return mpi;
}

// LibTorch gives every process all cores, and ranks that share them then run many times slower.
void share_cores(int ranks_on_host, const Environment& environment) {
  if (environment.contains("OMP_NUM_THREADS") || environment.contains("MKL_NUM_THREADS")) return;
  const int share = std::max(1, std::min(usable_cores(), machine_cores() / ranks_on_host));
  if (at::get_num_threads() > share) at::set_num_threads(share);
}

}  // namespace

Job join_job(const Settings& settings, const Environment& environment,
             std::optional<int> lent_communicator) {
  set_reporting_rank(std::nullopt);
  const auto mpi = connect(settings, environment, lent_communicator);
  Job job;
  if (!mpi || mpi->size() == 1) {
    choose_shard_size(settings.sharding, {0});
    job.world = make_single_communicator();
  } else {
    set_reporting_rank(mpi->rank());
    mpi->require_same("Accelerator(), " + settings.description, "Give all ranks the same options.");
    const auto hosts = mpi->all_gather_number(mpi->host());
    const int shards = choose_shard_size(settings.sharding, hosts);
    job.state.distributed_type = shards > 1 ? DistributedType::FSDP : DistributedType::MULTI_CPU;
    job.host = mpi->host();
    job.state.num_processes = mpi->size();
    job.state.process_index = mpi->rank();
    job.state.local_process_index =
        static_cast<int>(std::count(hosts.begin(), hosts.begin() + mpi->rank(), mpi->host()));
    job.state.mesh = Mesh({1, mpi->size() / shards, shards, 1}, mpi->rank(), mpi->size());
    share_cores(static_cast<int>(std::ranges::count(hosts, mpi->host())), environment);
    job.world = settings.transport == Transport::Mpi
                    ? mpi
                    : make_shared_window_communicator(mpi, mpi->host());
    if (shards > 1) {
      job.shard_ranks = job.world->split(job.state.mesh.coordinate(Axis::Replicate));
      job.replicate_ranks = shards == mpi->size()
                                ? make_single_communicator()
                                : job.world->split(job.state.mesh.coordinate(Axis::Shard));
    }
  }
  job.state.mixed_precision = settings.mixed_precision;
  job.state.backend = job.world->transport();
  return job;
}

}  // namespace accel::detail
