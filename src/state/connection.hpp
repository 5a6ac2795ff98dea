// Choosing the transports, and opening them.
#pragma once

#include <optional>

#include "base/environment.hpp"
#include "comm/store/rendezvous.hpp"
#include "config/settings.hpp"

namespace accel::detail {

/// Connects the ranks' host memory: those of the lent MPI communicator if there is one, else those
/// that the launcher or the host program's MPI started. The store is null under MPI, and both are
/// for a process on its own. Throws if there should be others and they cannot be reached.
StoreConnection connect_hosts(const Settings& settings, const Environment& environment,
                              std::optional<int> lent_communicator, bool on_gpus);

/// Whether this process is a copy, made by fork(), of the one that connected. It has none of that
/// one's threads, and must leave its files and its job alone.
bool is_forked_child();

/// Collective. Adds the ranks' GPUs to `ranks`. Without a `store` it has rank 0 serve one.
std::shared_ptr<Communicator> connect_gpus(std::shared_ptr<Communicator> ranks, Store store,
                                           c10::Device device, const Environment& environment);

}  // namespace accel::detail
