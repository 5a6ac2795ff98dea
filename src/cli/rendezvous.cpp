#include "cli/rendezvous.hpp"

#include <netdb.h>
#include <poll.h>
#include <sys/socket.h>

#include <map>
#include <memory>

#include "base/report.hpp"
#include "base/sockets.hpp"
#include "base/text.hpp"
#include "base/waiting.hpp"

namespace accel::detail {
namespace {

constexpr int pause_milliseconds = 200;

// Accepted sockets inherit the limits, so that a client that sends nothing cannot block the others.
File open_socket(const addrinfo& address) {
  File own(socket(address.ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const int on = 1;
  const timeval patience{.tv_sec = 5, .tv_usec = 0};
  setsockopt(own.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  setsockopt(own.get(), SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
  setsockopt(own.get(), SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
  return own;
}

bool has_input(const File& connection, int milliseconds) {
  pollfd wish{.fd = connection.get(), .events = POLLIN, .revents = 0};
  return poll(&wish, 1, milliseconds) > 0;
}

// Both sides exchange one message of this size, filled up with spaces.
constexpr size_t message_bytes = 512;

void send_message(const File& connection, std::string text) {
  text.resize(message_bytes, ' ');
  send(connection.get(), text.data(), text.size(), MSG_NOSIGNAL);
}

std::string receive_message(const File& connection) {
  std::string text(message_bytes, ' ');
  if (recv(connection.get(), text.data(), text.size(), MSG_WAITALL) != std::ssize(text)) return {};
  return std::string(trim(text));
}

// Listens at the address if it is this machine's and free, and connects to it otherwise. The result
// is not open if neither works yet: a pod's name, for one, is unknown until it has started.
File listen_or_connect(const std::string& host, const std::string& port, bool& is_listening) {
  addrinfo wish{};
  wish.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  // Many machines map their own name to a loopback address, which the others cannot reach.
  if (getaddrinfo(host == host_name() ? "0.0.0.0" : host.c_str(), port.c_str(), &wish, &found) != 0)
    return File();
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);
  File own = open_socket(*found);
  is_listening =
      bind(own.get(), found->ai_addr, found->ai_addrlen) == 0 && listen(own.get(), SOMAXCONN) == 0;
  if (is_listening) return own;
  own = open_socket(*found);
  return connect(own.get(), found->ai_addr, found->ai_addrlen) == 0 ? std::move(own) : File();
}

// The other launchers' connections, by their greetings.
using Launchers = std::multimap<std::string, File>;

void accept_launcher(const File& listener, const std::string& job, Launchers& others) {
  if (has_input(listener, pause_milliseconds)) {
    File connection(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC));
    const std::string greeting = receive_message(connection);
    if (greeting.starts_with(job)) others.emplace(greeting, std::move(connection));
  }
  // A launcher sends nothing after its greeting, so input means that it has gone.
  std::erase_if(others, [](const auto& other) { return has_input(other.second, 0); });
}

// Returns this machine's number.
int64_t number_machines(const Config& config, int64_t machines) {
  const std::string host = config.text("main_process_ip");
  const std::string port = config.text("main_process_port");
  const std::string job = fmt::format(
      "accel job '{}' of {} machines:", printable(config.text("rdzv_id"), 64), machines);
  const auto start = std::chrono::steady_clock::now();
  const auto require_time = [&](std::string_view state) {
    if (std::chrono::steady_clock::now() - start <= Seconds(config.number("timeout"))) return;
    fail(
        "the launchers did not all meet at {}:{} within the timeout: {}. Start one on each of the "
        "{} machines, or number them with --machine_rank.",
        host, port, state, machines);
  };
  bool is_listening = false;
  File link = listen_or_connect(host, port, is_listening);
  for (; link.get() < 0; link = listen_or_connect(host, port, is_listening)) {
    require_time("nothing answers there");
    poll(nullptr, 0, pause_milliseconds);
  }
  if (is_listening) {
    Launchers others;
    for (; std::ssize(others) + 1 < machines; accept_launcher(link, job, others)) {
      require_time(fmt::format("{} came", others.size() + 1));
    }
    link = File();  // Rank 0's store needs the port.
    int64_t number = 0;
    for (const auto& other : others) send_message(other.second, std::to_string(++number));
    return 0;
  }
  // Numbers go by the order of greetings, so that a machine gets the same one in every run.
  send_message(link, fmt::format("{}{:010} {}", job, config.integer("machine_rank"), host_name()));
  while (!has_input(link, pause_milliseconds)) require_time("some are missing");
  const int64_t number = parse_integer(receive_message(link)).value_or(0);
  if (number > 0 && number < machines) return number;
  fail(
      "{}:{} turned this launcher away, or its launcher has ended. Give all machines the same "
      "--rdzv_id and --num_machines, and each job a port of its own.",
      host, port);
}

}  // namespace

void meet_other_launchers(const Config& config, Placement& placement) {
  if (!placement.needs_rendezvous) return;
  placement.own_ranks =
      even_part(placement.ranks, placement.machines, number_machines(config, placement.machines));
  placement.needs_rendezvous = false;
}

}  // namespace accel::detail
