// A library that the launcher preloads into mpirun for a job on one machine. mpirun listens on all
// interfaces for daemons on other hosts, even if there are none, and has no option against that.
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstring>

// NOLINTNEXTLINE(*-inconsistent-declaration-parameter-name): glibc's names are reserved.
extern "C" int bind(int descriptor, const sockaddr* address, socklen_t length) noexcept {
  sockaddr_in narrow{};
  sockaddr_in6 narrow6{};
  const void* chosen = address;
  if (length >= sizeof narrow && address->sa_family == AF_INET) {
    std::memcpy(&narrow, address, length = sizeof narrow);
    if (narrow.sin_addr.s_addr == htonl(INADDR_ANY))
      narrow.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    chosen = &narrow;
  } else if (length >= sizeof narrow6 && address->sa_family == AF_INET6) {
    std::memcpy(&narrow6, address, length = sizeof narrow6);
    if (IN6_IS_ADDR_UNSPECIFIED(&narrow6.sin6_addr)) narrow6.sin6_addr = in6addr_loopback;
    chosen = &narrow6;
  }
  return static_cast<int>(syscall(SYS_bind, descriptor, chosen, length));
}
