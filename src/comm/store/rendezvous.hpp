#pragma once

#include "comm/host_transport.hpp"
#include "comm/store/store.hpp"

namespace accel::detail {

struct Rendezvous {
  StoreAddress address;
  /// torchrun's agent serves the store. Otherwise rank 0 does.
  bool is_served = false;
  int rank = 0;
  int ranks = 1;
  /// How long a rank's process may be silent before it counts as dead.
  Seconds patience{};
};

struct StoreConnection {
  /// No other job, and no earlier attempt at this one, sees its keys.
  Store store;
  std::shared_ptr<HostTransport> transport;
};

/// Waits for all ranks, and gives the watch a board.
StoreConnection connect_store(const Rendezvous& rendezvous, const std::shared_ptr<Watch>& watch);

}  // namespace accel::detail
