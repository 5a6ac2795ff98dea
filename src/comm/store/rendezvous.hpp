#pragma once

#include "comm/host_transport.hpp"
#include "comm/store/store.hpp"

namespace accel::detail {

/// What tells a job's ranks from those of another job that was given the same port.
struct JobIdentity {
  std::string name{};
  /// The working directory, if ranks on rank 0's host must share it.
  std::string folder{};
  /// Whether another job can have the same name. Rank 0 then waits a moment for its ranks.
  bool may_have_twin = false;
};

struct Rendezvous {
  StoreAddress address;
  /// torchrun's agent serves the store. Otherwise rank 0 does.
  bool is_served = false;
  int rank = 0;
  int ranks = 1;
  /// How long a rank's process may be silent before it counts as dead.
  Seconds patience{};
  JobIdentity job{};
};

struct StoreConnection {
  /// For NCCL. No other job, and no earlier attempt at this one, sees its keys.
  Store store;
  std::shared_ptr<HostTransport> transport;
};

/// Waits for all ranks to reach the store, and attaches a board to the watch. Throws `RankLost` at
/// the time-out, and `Error` if another job uses the same port.
StoreConnection connect_store(const Rendezvous& rendezvous, const std::shared_ptr<Watch>& watch);

}  // namespace accel::detail
