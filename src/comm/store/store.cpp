#include "comm/store/store.hpp"

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include <map>

#include "base/report.hpp"
#include "base/sockets.hpp"

namespace accel::detail {
namespace {

std::string first_line(const c10::Error& error) {
  const std::string text = error.what_without_backtrace();
  return text.substr(0, text.find('\n'));
}

std::map<std::string, Store>& open_stores() {
  static auto* const stores = new std::map<std::string, Store>;  // Exit handlers use them.
  return *stores;
}

}  // namespace

std::chrono::milliseconds as_milliseconds(Seconds time) {
  constexpr std::chrono::days longest(20);  // It reaches poll() as an int.
  return std::chrono::ceil<std::chrono::milliseconds>(std::min<Seconds>(time, longest));
}

int serve_store(const StoreAddress& address) try {
  // Other ranks may need a store until this process has run its exit handlers.
  static auto* const servers = new std::map<std::string, c10::intrusive_ptr<c10d::TCPStore>>;
  auto& server = (*servers)[fmt::format("{}:{}", address.host, address.port)];
  if (server) return server->getPort();
  c10d::TCPStoreOptions options;
  options.port = address.port;
  options.isServer = true;
  options.waitWorkers = false;
  // LibTorch itself would listen on all interfaces.
  if (auto bound = bind_address(address.host, address.port)) {
    options.port = bound->port;
    options.masterListenFd = bound->socket.release();
  }
  server = c10::make_intrusive<c10d::TCPStore>(address.host, options);
  return server->getPort();
} catch (const c10::Error& error) {
  fail(
      "cannot serve the ranks' store at {}:{}: {}. Give each job its own main_process_port or "
      "MASTER_PORT.",
      address.host, address.port, first_line(error));
}

Store open_store(const StoreAddress& address, std::string_view use, Seconds timeout) try {
  Store& store = open_stores()[fmt::format("{}:{} {}", address.host, address.port, use)];
  c10d::TCPStoreOptions options;
  options.port = address.port;
  options.waitWorkers = false;
  options.timeout = as_milliseconds(timeout);
  if (!store) store = c10::make_intrusive<c10d::TCPStore>(address.host, options);
  store->setTimeout(options.timeout);
  return store;
} catch (const c10::Error& error) {
  throw RankLost(labelled(fmt::format(
      "waited {:g} s for rank 0's store at {}:{}: {}. Check the address, and any firewall.",
      timeout.count(), address.host, address.port, first_line(error))));
}

void forget_open_stores() { open_stores().clear(); }

Store store_under(const Store& store, const std::string& prefix) {
  return c10::make_intrusive<c10d::PrefixStore>(prefix, store);
}

std::vector<uint8_t> to_store_value(std::string_view text) { return {text.begin(), text.end()}; }

std::optional<std::string> look_up(c10d::Store& store, const std::string& key) {
  if (!store.check({key})) return std::nullopt;
  return store.get_to_str(key);
}

void fail_without_store(const c10::Error& cause) {
  throw RankLost(labelled("rank 0 has died, or its host cannot be reached: " + first_line(cause)));
}

}  // namespace accel::detail
