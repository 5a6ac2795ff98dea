#include "state/connection.hpp"

#include <accel/capabilities.hpp>
#include <accel/detail/codec.hpp>

#include <unistd.h>

#include <cstdlib>

#include "base/process_table.hpp"
#include "base/report.hpp"
#include "base/roll_call.hpp"
#include "base/sockets.hpp"
#include "base/text.hpp"
#include "base/variables.hpp"
#include "comm/gpu/device_communicator.hpp"
#include "comm/gpu/staging_communicator.hpp"
#include "comm/mpi/connection.hpp"
#include "state/discovery.hpp"

namespace accel::detail {
namespace {

pid_t connected_process = 0;

bool meets_in_store(const Settings& settings, const Environment& environment,
                    const LaunchedAs& launch, bool on_gpus) {
  if (settings.transport != Transport::Auto) return settings.transport == Transport::Store;
  if (mpi_is_running()) return false;
  if (!is_mpi_available() || launch.launcher == own_launcher) return true;
  if (!launch.serves_mpi && environment.contains("MASTER_ADDR")) return true;
  // Between hosts the store is too slow for gradients, which only GPUs send another way.
  const bool is_plain_srun = launch.launcher == "Slurm" && !environment.contains("PMIX_RANK") &&
                             environment.contains("MASTER_ADDR");
  return on_gpus && (!launch.serves_mpi || is_plain_srun);
}

JobIdentity identify_job(const Environment& environment, const LaunchedAs& launch, bool is_served) {
  static bool is_first = true;  // The ranks of a process's later Accelerators are the same.
  JobIdentity job{.name = variable_or_empty(environment, job_id_variable)};
  // Without --rdzv-id, torchrun calls each job "none".
  const bool is_named = !launch.job.empty() && (launch.job != "none" || launch.is_on_one_host);
  job.may_have_twin =
      std::exchange(is_first, false) && !is_served && !(is_named && launch.is_on_one_host);
  if (!job.name.empty()) return job;
  job.name = launch.job;
  if (is_named && launch.launcher != "Slurm") return job;  // Steps are numbered within a Slurm job.
  job.name += name_job(own_command_line(), environment);
  std::error_code ignored;
  if (!is_served) job.folder = std::filesystem::current_path(ignored);
  return job;
}

Rendezvous find_rendezvous(const Settings& settings, const Environment& environment,
                           const LaunchedAs& launch) {
  constexpr int64_t last_port = 65535;
  if (!launch.knows_ranks) {
    fail("{}, and tells only MPI how many ranks there are. Use accel launch, or the transport mpi.",
         launch.describe());
  }
  std::string host = variable_or_empty(environment, "MASTER_ADDR");
  const int64_t port = parse_integer(variable_or_empty(environment, "MASTER_PORT")).value_or(0);
  if (host.empty() || port < 1 || port > last_port) {
    fail(
        "{}. Without MPI, ranks find each other through "
        "MASTER_ADDR and MASTER_PORT: set them to rank 0's host and a port from 1 to {}.",
        launch.describe(), last_port);
  }
  const bool is_served = variable_or_empty(environment, "TORCHELASTIC_USE_AGENT_STORE") == "True";
  if (!is_served && (launch.is_on_one_host || host == "localhost")) host = loopback_address;
  return {.address = {.host = host, .port = static_cast<int>(port)},
          .is_served = is_served,
          .rank = launch.rank,
          .ranks = launch.ranks,
          // A debugger stops all of a rank's threads.
          .patience = settings.debug ? settings.timeout : Seconds(5),
          .job = identify_job(environment, launch, is_served)};
}

std::shared_ptr<HostTransport> connect_launched(const LaunchedAs& launch,
                                                const std::shared_ptr<Watch>& watch) {
  const auto remedy = fmt::format("Start the job with: accel launch --num_processes {} PROGRAM",
                                  launch.knows_ranks ? std::to_string(launch.ranks) : "N");
  if (!launch.serves_mpi && !mpi_is_running() && is_mpi_available()) {
    fail(
        "{}, but not for MPI, and MASTER_ADDR is not set. {}, or set MASTER_ADDR and MASTER_PORT "
        "to rank 0's host and a free port",
        launch.describe(), remedy);
  }
  watch->guard(start_mpi);
  auto mpi = connect_mpi(std::nullopt, watch);
  if (mpi->size() < launch.ranks) {
    fail(
        "{}, but MPI connects only {}: that launcher does "
        "not match the MPI library that accel was built with. {} (under Slurm, try srun "
        "--mpi=pmix)",
        launch.describe(), mpi->size(), remedy);
  }
  return mpi;
}

// ProcessGroupNCCL passes NCCL's identifier around through a store, and its threads poll that.
Store serve_from_first_rank(Communicator& ranks, const Environment& environment) {
  static int64_t stores_made = 0;
  std::tuple<std::string, int, int64_t> fields;
  if (ranks.rank() == 0) {
    const std::string named = variable_or_empty(environment, "MASTER_ADDR");
    std::string host = named.empty() ? host_name() : named;
    if (!ranks.spans_hosts()) host = loopback_address;
    fields = {host, serve_store({.host = host}), stores_made++};
  }
  const auto [host, port, number] =
      decode<decltype(fields)>(ranks.broadcast_bytes(encode(fields), 0));
  return store_under(open_store({.host = host, .port = port}, "gpus", ranks.watch().timeout()),
                     std::to_string(number));
}

}  // namespace

StoreConnection connect_hosts(const Settings& settings, const Environment& environment,
                              std::optional<int> lent_communicator, bool on_gpus) {
  const auto make_watch = [&] { return std::make_shared<Watch>(settings.timeout); };
  connected_process = getpid();
  claim_rank();
  if (lent_communicator) {
    if (settings.transport == Transport::Store) {
      fail("a communicator was lent, so the transport cannot be store");
    }
    if (is_mpi_available() && !mpi_is_running()) {
      fail("a communicator was lent, but MPI is not running. Call MPI_Init().");
    }
    answer_roll_call(environment, has_borrowed);
    return {.store = {}, .transport = connect_mpi(lent_communicator, make_watch())};
  }
  const LaunchedAs launch = discover_launch(environment);
  if (launch.ranks == 1 && !mpi_is_running()) return {};
  if (launch.ranks > 1) set_reporting_rank(launch.rank);
  if (!mpi_is_running()) answer_roll_call(environment, is_connecting);
  auto connection =
      meets_in_store(settings, environment, launch, on_gpus)
          ? connect_store(find_rendezvous(settings, environment, launch), make_watch())
          : StoreConnection{.store = {}, .transport = connect_launched(launch, make_watch())};
  answer_roll_call(environment, has_connected);
  return connection;
}

bool is_forked_child() { return getpid() != connected_process; }

std::shared_ptr<Communicator> connect_gpus(std::shared_ptr<Communicator> ranks, Store store,
                                           c10::Device device, const Environment& environment) {
  const auto identities = ranks->all_gather_bytes(gpus()->identity(device));
  for (const std::string& identity : identities) {
    std::vector<int> sharers;
    for (int rank = 0; rank < ranks->size(); ++rank) {
      if (identities[rank] == identity) sharers.push_back(rank);
    }
    if (sharers.size() == 1) continue;
    OneTimeWarning()(fmt::format(
        "{} share a GPU, which NCCL does not allow, so tensors travel through host memory. For "
        "speed, start one rank per GPU.",
        describe_ranks(sharers)));
    return std::make_shared<StagingCommunicator>(std::move(ranks));
  }
  // Without this, NCCL may deadlock on two communicators even if all ranks launch in one order.
  setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "1", /*overwrite=*/0);
  if (!store) store = serve_from_first_rank(*ranks, environment);
  return make_backend_communicator(std::move(ranks), device, *gpus(), store);
}

}  // namespace accel::detail
