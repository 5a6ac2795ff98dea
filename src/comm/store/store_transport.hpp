#pragma once

#include "comm/host_transport.hpp"
#include "comm/store/store.hpp"

namespace accel::detail {

/// Collective. The transport in which every byte passes through the store's server. It is meant for
/// the small messages by which ranks agree; bulk data should take shared windows or NCCL.
std::shared_ptr<HostTransport> make_store_transport(Store store, Membership membership);

}  // namespace accel::detail
