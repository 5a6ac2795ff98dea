#pragma once

#include "comm/communicator.hpp"

namespace accel::detail {

/// `ranks`, with each call timed as communication and shown in profiles. So are its splits.
std::shared_ptr<Communicator> make_traced_communicator(std::shared_ptr<Communicator> ranks);

}  // namespace accel::detail
