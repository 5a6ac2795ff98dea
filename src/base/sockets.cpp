#include "base/sockets.hpp"

#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstring>
#include <memory>

#include "base/report.hpp"

namespace accel::detail {

std::optional<BoundPort> bind_address(const std::string& address, int port) {
  addrinfo wanted{};
  wanted.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV;
  wanted.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (getaddrinfo(address.c_str(), std::to_string(port).c_str(), &wanted, &found) != 0) return {};
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);
  File own(socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const int on = 1;
  setsockopt(own.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  if (bind(own.get(), found->ai_addr, found->ai_addrlen) != 0 ||
      getsockname(own.get(), found->ai_addr, &found->ai_addrlen) != 0) {
    if (errno == EADDRNOTAVAIL) return {};
    fail("cannot have port {} of {}: {}.{}", port, address, std::strerror(errno),
         errno == EADDRINUSE ? " Give each job its own main_process_port or MASTER_PORT." : "");
  }
  // The port lies at the same place in an IPv6 address.
  const int bound = ntohs(reinterpret_cast<sockaddr_in*>(found->ai_addr)->sin_port);
  return BoundPort{.socket = std::move(own), .port = bound};
}

BoundPort bind_loopback(int port) {
  auto bound = bind_address(std::string(loopback_address), port);
  if (!bound) fail("cannot use the address {}", loopback_address);
  return *std::move(bound);
}

std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

}  // namespace accel::detail
