// LibTorch's key-value store over TCP, through which ranks find each other without MPI.
#pragma once

#include <c10/util/intrusive_ptr.h>

#include <torch/csrc/distributed/c10d/Store.hpp>

#include <optional>
#include <string>
#include <string_view>

#include "base/waiting.hpp"

namespace accel::detail {

using Store = c10::intrusive_ptr<c10d::Store>;

struct StoreAddress {
  std::string host;
  int port = 0;
};

/// Serves a store until this process ends, and returns its port. Port 0 picks a free one. A numeric
/// host is served on its interface alone. Asking for the same again gives the same store.
int serve_store(const StoreAddress& address);

/// Waits for the server. Any thread may use the result, but it takes one request at a time, so each
/// `use` has a connection of its own. Those are kept, since LibTorch asks DNS for each new one.
Store open_store(const StoreAddress& address, std::string_view use, Seconds timeout);
/// For when a server has gone.
void forget_open_stores();

/// A view of the keys that begin with `prefix`.
Store store_under(const Store& store, const std::string& prefix);

/// What LibTorch's options can hold of it.
std::chrono::milliseconds as_milliseconds(Seconds time);

std::vector<uint8_t> to_store_value(std::string_view text);
/// Does not wait for the key.
std::optional<std::string> look_up(c10d::Store& store, const std::string& key);

/// Throws an `Error` for what the store has thrown.
[[noreturn]] void fail_without_store(const c10::Error& cause);

}  // namespace accel::detail
