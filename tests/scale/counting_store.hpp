#pragma once

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

namespace accel::tests {

/// One rank's view of a store.
struct CountingStore final : c10d::PrefixStore {
  explicit CountingStore(c10::intrusive_ptr<c10d::Store> store)
      : PrefixStore("counted", std::move(store)) {}

  void set(const std::string& key, const std::vector<uint8_t>& value) override {
    bytes += std::ssize(value);
    PrefixStore::set(key, value);
  }
  std::vector<uint8_t> get(const std::string& key) override { return multiGet({key}).at(0); }
  std::vector<std::vector<uint8_t>> multiGet(const std::vector<std::string>& keys) override {
    auto values = PrefixStore::multiGet(keys);
    keys_read += std::ssize(keys);
    for (const auto& value : values) bytes += std::ssize(value);
    return values;
  }

  int64_t keys_read = 0;
  /// Written and read.
  int64_t bytes = 0;
};

}  // namespace accel::tests
