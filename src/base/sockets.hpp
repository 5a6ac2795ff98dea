#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "base/process.hpp"

namespace accel::detail {

inline constexpr std::string_view loopback_address = "127.0.0.1";

struct BoundPort {
  File socket;
  int port = 0;
};

/// A TCP socket on the loopback address; port 0 picks a free one. Until it listens, it keeps the
/// port from being picked again, but lets another process that asks for it have it.
BoundPort bind_loopback(int port);

/// Binds a TCP socket to a numeric address. Nothing is returned for a name, which
/// other hosts may resolve differently, nor for an address that no interface has, as behind NAT.
std::optional<BoundPort> bind_address(const std::string& address, int port);

std::string host_name();

}  // namespace accel::detail
