#pragma once

#include <memory>

#include "comm/host_transport.hpp"

namespace accel::detail {

/// The transport in which ranks of one host reduce straight out of each other's memory, and only
/// each host's result crosses the network. Other bulk data goes through `base`.
///
/// Collective. Ranks that pass the same `host` must be on one machine. Returns `base` itself on all
/// ranks if no two share a host or memory cannot be shared.
std::shared_ptr<Communicator> make_shared_window_communicator(std::shared_ptr<HostTransport> base,
                                                              int host);

}  // namespace accel::detail
