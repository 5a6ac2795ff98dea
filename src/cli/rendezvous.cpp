#include "cli/rendezvous.hpp"

#include <netdb.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <memory>

#include "base/report.hpp"
#include "base/sockets.hpp"
#include "base/text.hpp"
#include "base/waiting.hpp"

namespace accel::detail {
namespace {

using Addresses = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;

// Null if the name is not known, as a pod's is not until it has started.
Addresses look_up(const std::string& host, const std::string& port) {
  addrinfo wish{};
  wish.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (getaddrinfo(host.c_str(), port.c_str(), &wish, &found) != 0) found = nullptr;
  return {found, freeaddrinfo};
}

// Accepted sockets inherit the limits, so that a silent stranger holds up nobody for long.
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

class Rendezvous {
 public:
  Rendezvous(const Config& config, int64_t machines)
      : host_(config.text("main_process_ip")),
        port_(config.text("main_process_port")),
        job_(fmt::format("accel job '{}' of {} machines:", printable(config.text("rdzv_id"), 64),
                         machines)),
        // Numbers go by this order, so that a machine gets the same one in every run.
        order_(fmt::format("{:010} {}", config.integer("machine_rank"), host_name())),
        machines_(machines) {}

  /// Does what can be done now, and returns whether this machine has its number.
  bool advance() {
    if (listener_.get() < 0 && connection_.get() < 0) find_place();
    if (listener_.get() >= 0) return admit_guests();
    if (connection_.get() < 0 || !has_input(connection_, pause)) return false;
    number_ = parse_integer(receive_message(connection_)).value_or(0);
    if (number_ > 0 && number_ < machines_) return true;
    fail(
        "{}:{} turned this launcher away, or its launcher has ended. Give all machines the same "
        "--rdzv_id and --num_machines, and each job a port of its own.",
        host_, port_);
  }

  [[nodiscard]] int64_t number() const { return number_; }

  [[noreturn]] void give_up() const {
    std::string state = connection_.get() >= 0 ? "some are missing" : "nothing answers there";
    if (listener_.get() >= 0) state = fmt::format("{} came", guests_.size() + 1);
    fail(
        "the launchers did not all meet at {}:{} within the timeout: {}. Start one on each of the "
        "{} machines, or number them with --machine_rank.",
        host_, port_, state, machines_);
  }

 private:
  struct Guest {
    std::string greeting;
    File connection;
  };
  static constexpr int pause = 200;  // Milliseconds.

  void find_place() {
    // Many machines map their own name to a loopback address, which the others cannot reach.
    const Addresses own = look_up(host_ == host_name() ? "0.0.0.0" : host_, port_);
    if (!own) {
      poll(nullptr, 0, pause);
      return;
    }
    File attempt = open_socket(*own);
    if (bind(attempt.get(), own->ai_addr, own->ai_addrlen) == 0 &&
        listen(attempt.get(), SOMAXCONN) == 0) {
      listener_ = std::move(attempt);
      return;
    }
    File connection = open_socket(*own);
    if (connect(connection.get(), own->ai_addr, own->ai_addrlen) != 0) {
      poll(nullptr, 0, pause);
      return;
    }
    send_message(connection, job_ + order_);
    connection_ = std::move(connection);
  }

  bool admit_guests() {
    if (has_input(listener_, pause)) {
      File connection(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC));
      if (auto greeting = receive_message(connection); greeting.starts_with(job_)) {
        guests_.push_back({.greeting = std::move(greeting), .connection = std::move(connection)});
      }
    }
    // A guest sends nothing more, so input means that it has gone.
    std::erase_if(guests_, [](const Guest& guest) { return has_input(guest.connection, 0); });
    if (std::ssize(guests_) + 1 < machines_) return false;
    listener_ = File();
    std::ranges::sort(guests_, {}, &Guest::greeting);
    for (int64_t number = 0; const Guest& guest : guests_) {
      send_message(guest.connection, std::to_string(++number));
    }
    return true;
  }

  std::string host_;
  std::string port_;
  std::string job_;
  std::string order_;
  int64_t machines_;
  int64_t number_ = 0;
  File listener_;
  File connection_;
  std::vector<Guest> guests_;
};

}  // namespace

void meet_other_launchers(const Config& config, Placement& placement) {
  if (!placement.needs_rendezvous) return;
  Rendezvous rendezvous(config, placement.machines);
  if (!poll_until([&] { return rendezvous.advance(); }, Seconds(config.number("timeout")))) {
    rendezvous.give_up();
  }
  placement.own_ranks = even_part(placement.ranks, placement.machines, rendezvous.number());
  placement.needs_rendezvous = false;
}

}  // namespace accel::detail
