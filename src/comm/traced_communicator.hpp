#pragma once

#include "comm/communicator.hpp"

namespace accel::detail {

/// Wraps `ranks` so that calls on it and on its splits count as communication time and show in
/// profiles.
std::shared_ptr<Communicator> make_traced_communicator(std::shared_ptr<Communicator> ranks);

}  // namespace accel::detail
