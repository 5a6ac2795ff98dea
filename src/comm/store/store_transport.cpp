#include "comm/store/store_transport.hpp"

#include <ATen/Functions.h>

#include <algorithm>
#include <fstream>

#include "base/report.hpp"
#include "base/sockets.hpp"
#include "comm/shm/window_kernel.hpp"

namespace accel::detail {
namespace {

// The server drops a client that sends a value of more than 8 MiB.
constexpr int64_t most_per_value = int64_t{2} << 20;

using Value = std::vector<uint8_t>;

std::span<uint8_t> bytes_of(const at::Tensor& tensor) {
  return {static_cast<uint8_t*>(tensor.data_ptr()), tensor.nbytes()};
}

void for_each_value(size_t bytes, c10::function_ref<void(size_t begin, size_t size)> visit) {
  for (size_t begin = 0; begin < bytes; begin += most_per_value) {
    visit(begin, std::min<size_t>(most_per_value, bytes - begin));
  }
}

// Containers on different machines can have one name.
std::string machine_name() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  return host_name() + boot;
}

class StoreTransport final : public HostTransport {
 public:
  StoreTransport(Store store, Membership membership)
      : HostTransport(std::move(membership)), store_(std::move(store)) {
    const auto machines = exchange(to_store_value(machine_name()));
    host_ = static_cast<int>(std::ranges::find(machines, machines[rank()]) - machines.begin());
    spans_hosts_ = std::ranges::count(machines, machines[rank()]) < size();
  }

  [[nodiscard]] std::string transport() const override { return "TCPStore"; }
  void barrier() override { exchange({}); }

  void all_reduce(const at::Tensor& tensor, ReduceOp op) override {
    check_reducible(tensor, op);
    if (tensor.numel() == 0) return;
    for (const at::Tensor& piece : tensor.view(-1).split(most_per_value / tensor.element_size())) {
      const auto rows = at::empty({size(), piece.numel()}, piece.options());
      all_gather(rows, piece);
      combine_rows(rows, op);
      piece.copy_(rows[0]);
    }
  }

  void broadcast(const at::Tensor& tensor, int root) override {
    for_each_value(tensor.nbytes(), [&](size_t begin, size_t count) {
      const auto piece = bytes_of(tensor).subspan(begin, count);
      take(exchange(piece.first(rank() == root ? count : 0))[root], piece);
    });
  }

  void all_gather(const at::Tensor& whole, const at::Tensor& part) override {
    for_each_value(part.nbytes(), [&](size_t begin, size_t count) {
      const auto values = exchange(bytes_of(part).subspan(begin, count));
      for (size_t other = 0; other < values.size(); ++other) {
        take(values[other], bytes_of(whole).subspan((other * part.nbytes()) + begin, count));
      }
    });
  }

  void all_to_all(const at::Tensor& received, const at::Tensor& sent) override {
    if (sent.numel() == 0) return;
    for (int other = 0; other < size(); ++other) send(sent.view({size(), -1})[other], other);
    for (int other = 0; other < size(); ++other) receive(received.view({size(), -1})[other], other);
  }

  void send(const at::Tensor& tensor, int destination) override try {
    require_in_step();
    for_each_value(tensor.nbytes(), [&](size_t begin, size_t count) {
      const auto piece = bytes_of(tensor).subspan(begin, count);
      store_->set(message_key(rank(), destination, sent_[destination]++),
                  Value(piece.begin(), piece.end()));
    });
  } catch (const c10::DistError& error) {
    fail_without_store(error);
  }

  void receive(const at::Tensor& tensor, int source) override try {
    require_in_step();
    for_each_value(tensor.nbytes(), [&](size_t begin, size_t count) {
      const std::string key = message_key(source, rank(), received_[source]++);
      take(await({key}, source)[0], bytes_of(tensor).subspan(begin, count));
      store_->deleteKey(key);
    });
  } catch (const c10::DistError& error) {
    fail_without_store(error);
  }

  std::shared_ptr<HostTransport> split_transport(int color) override {
    Membership part = split_membership(color);
    return make_store_transport(store_under(store_, fmt::format("{}.{}", exchanges_, color)),
                                std::move(part));
  }

 private:
  static std::string message_key(int source, int destination, int64_t number) {
    return fmt::format("{}>{}:{}", source, destination, number);
  }

  static void take(const Value& value, std::span<uint8_t> target) {
    if (value.size() != target.size()) {
      fail("another rank sent {} bytes where this one expected {}", value.size(), target.size());
    }
    std::ranges::copy(value, target.begin());
  }

  // The store's own wait can be neither cancelled nor told that a rank has left.
  std::vector<Value> await(const std::vector<std::string>& keys, std::optional<int> peer = {}) {
    const auto are_posted = [&] {
      if (store_->check(keys)) return true;
      std::this_thread::sleep_for(std::chrono::microseconds(20));  // One thread serves all ranks.
      return false;
    };
    wait_for(are_posted, peer);
    return store_->multiGet(keys);
  }

  // An all-gather of one value per rank.
  std::vector<Value> exchange(std::span<const uint8_t> own) try {
    require_in_step();
    const auto key = [&](int64_t number, int owner) { return fmt::format("{}:{}", number, owner); };
    std::vector<std::string> keys(size());
    for (int owner = 0; owner < size(); ++owner) keys[owner] = key(exchanges_, owner);
    store_->set(keys[rank()], Value(own.begin(), own.end()));
    auto values = await(keys);
    // A rank that has posted this exchange's value has read the last one's.
    if (exchanges_ > 0) store_->deleteKey(key(exchanges_ - 1, rank()));
    ++exchanges_;
    return values;
  } catch (const c10::DistError& error) {
    fail_without_store(error);
  }

  Store store_;
  int64_t exchanges_ = 0;
  std::map<int, int64_t> sent_;
  std::map<int, int64_t> received_;
};

}  // namespace

std::shared_ptr<HostTransport> make_store_transport(Store store, Membership membership) {
  return std::make_shared<StoreTransport>(std::move(store), std::move(membership));
}

}  // namespace accel::detail
