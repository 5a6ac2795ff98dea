// Choosing the transports, and opening them.
#pragma once

#include <optional>

#include "base/environment.hpp"
#include "comm/store/rendezvous.hpp"
#include "config/settings.hpp"

namespace accel::detail {

/// Opens the transport for CPU tensors, among the ranks of the lent MPI communicator if there is
/// one, or else those that the launcher or the host program's MPI started. The result has no store
/// under MPI, and is empty for a single process. Throws if other ranks cannot be reached.
StoreConnection connect_hosts(const Settings& settings, const Environment& environment,
                              std::optional<int> lent_communicator, bool on_gpus);

/// Whether this process is a copy, made by fork(), of the one that connected. It has none of that
/// one's threads, and must leave its files and its job alone.
bool is_forked_child();

/// Collective. Wraps `ranks` so that it also takes GPU tensors. If `store` is null, rank 0 serves
/// one.
std::shared_ptr<Communicator> connect_gpus(std::shared_ptr<Communicator> ranks, Store store,
                                           c10::Device device, const Environment& environment);

}  // namespace accel::detail
