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

/// Connects to a store, waiting for its server. Any thread may use the result, but it takes one
/// request at a time, so each `use` has its own connection. Connections are kept, since LibTorch
/// asks DNS for each new one.
Store open_store(const StoreAddress& address, std::string_view use, Seconds timeout);
/// Drops the connections that `open_store` keeps, after their server has gone.
void forget_open_stores();

/// A view of the keys that begin with `prefix`.
Store store_under(const Store& store, const std::string& prefix);

/// Converts a time-out for c10d's options, capped at the longest that they can hold.
std::chrono::milliseconds as_milliseconds(Seconds time);

std::vector<uint8_t> to_store_value(std::string_view text);
/// Returns the value, or nothing if the key is not set. It does not wait.
std::optional<std::string> look_up(c10d::Store& store, const std::string& key);

/// Throws `RankLost` for an error of the store, whose server is rank 0 or its launcher.
[[noreturn]] void fail_without_store(const c10::Error& cause);

}  // namespace accel::detail
