#include "base/sockets.hpp"

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstring>

#include "base/report.hpp"

namespace accel::detail {

BoundPort bind_loopback(int port) {
  File own(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const int on = 1;
  setsockopt(own.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  address.sin_port = htons(static_cast<uint16_t>(port));
  socklen_t length = sizeof address;
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  if (bind(own.get(), generic, length) != 0 || getsockname(own.get(), generic, &length) != 0) {
    fail("cannot have port {} of {}: {}", port, loopback_address, std::strerror(errno));
  }
  return {.socket = std::move(own), .port = ntohs(address.sin_port)};
}

std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

}  // namespace accel::detail
