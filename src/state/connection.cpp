#include "state/connection.hpp"

#include <accel/capabilities.hpp>
#include <accel/detail/codec.hpp>

#include "base/report.hpp"
#include "base/roll_call.hpp"
#include "base/sockets.hpp"
#include "base/text.hpp"
#include "comm/device_communicator.hpp"
#include "comm/mpi/connection.hpp"
#include "state/discovery.hpp"

namespace accel::detail {
namespace {

std::string value_of(const Environment& environment, std::string_view name) {
  const auto found = environment.find(name);
  return found == environment.end() ? "" : found->second;
}

bool meets_in_store(const Settings& settings, const Environment& environment,
                    const LaunchedAs& launch, bool on_gpus) {
  if (settings.transport != Transport::Auto) return settings.transport == Transport::Store;
  if (mpi_is_running()) return false;
  if (!is_mpi_available() || launch.launcher == own_launcher) return true;
  // Between hosts the store is too slow for gradients, which only GPUs send another way.
  const bool is_plain_srun = launch.launcher == "Slurm" && !environment.contains("PMIX_RANK") &&
                             environment.contains("MASTER_ADDR");
  return on_gpus && (!launch.serves_mpi || is_plain_srun);
}

Rendezvous find_rendezvous(const Settings& settings, const Environment& environment,
                           const LaunchedAs& launch) {
  constexpr int64_t last_port = 65535;
  const std::string host = value_of(environment, "MASTER_ADDR");
  const int64_t port = parse_integer(value_of(environment, "MASTER_PORT")).value_or(0);
  if (host.empty() || port < 1 || port > last_port) {
    fail(
        "{} started this process as rank {} of {}. Without MPI, ranks find each other through "
        "MASTER_ADDR and MASTER_PORT: set them to rank 0's host and a port from 1 to {}.",
        launch.launcher, launch.rank, launch.ranks, last_port);
  }
  return {.address = {.host = host, .port = static_cast<int>(port)},
          .is_served = value_of(environment, "TORCHELASTIC_USE_AGENT_STORE") == "True",
          .rank = launch.rank,
          .ranks = launch.ranks,
          // A debugger stops all of a rank's threads.
          .patience = settings.debug ? settings.timeout : Seconds(5)};
}

std::shared_ptr<HostTransport> connect_launched(const LaunchedAs& launch,
                                                const std::shared_ptr<Watch>& watch) {
  const auto remedy =
      fmt::format("Start the job with: accel launch --num_processes {} PROGRAM", launch.ranks);
  if (!launch.serves_mpi && !mpi_is_running() && is_mpi_available()) {
    fail(
        "{} started this process as rank {} of {}, but not for MPI, through which CPU ranks "
        "connect. {}, or on one machine set ACCEL_TRANSPORT=store",
        launch.launcher, launch.rank, launch.ranks, remedy);
  }
  watch->guard(start_mpi);
  auto mpi = connect_mpi(std::nullopt, watch);
  if (mpi->size() < launch.ranks) {
    fail(
        "{} started this process as rank {} of {}, but MPI connects only {}: that launcher does "
        "not match the MPI library that accel was built with. {} (under Slurm, try srun "
        "--mpi=pmix)",
        launch.launcher, launch.rank, launch.ranks, mpi->size(), remedy);
  }
  return mpi;
}

// ProcessGroupNCCL passes NCCL's identifier around through a store, and its threads poll that.
Store serve_from_first_rank(Communicator& ranks, const Environment& environment) {
  static int64_t stores_made = 0;
  std::tuple<std::string, int, int64_t> fields;
  if (ranks.rank() == 0) {
    const std::string named = value_of(environment, "MASTER_ADDR");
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
  if (lent_communicator) {
    if (settings.transport == Transport::Store) {
      fail("a communicator was lent, so the transport cannot be store");
    }
    if (is_mpi_available() && !mpi_is_running()) {
      fail("a communicator was lent, but MPI is not running. Call MPI_Init().");
    }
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
    return make_staging_communicator(std::move(ranks));
  }
  if (!store) store = serve_from_first_rank(*ranks, environment);
  return make_backend_communicator(std::move(ranks), device, *gpus(), store);
}

}  // namespace accel::detail
