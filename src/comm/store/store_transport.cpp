#include "comm/store/store_transport.hpp"

#include <accel/detail/codec.hpp>

#include <ATen/Functions.h>

#include <algorithm>
#include <fstream>

#include "base/fingerprint.hpp"
#include "base/report.hpp"
#include "base/sockets.hpp"
#include "comm/shm/window_kernel.hpp"

namespace accel::detail {
namespace {

// The server drops a client that sends a value of more than 8 MiB.
constexpr int64_t most_per_value = int64_t{2} << 20;

using Value = std::vector<uint8_t>;
using Bytes = std::span<uint8_t>;

Bytes bytes_of(const at::Tensor& tensor) {
  return {static_cast<uint8_t*>(tensor.data_ptr()), tensor.nbytes()};
}

void for_each_value(size_t bytes, size_t most,
                    c10::function_ref<void(size_t begin, size_t size)> visit) {
  for (size_t begin = 0; begin < bytes; begin += most) visit(begin, std::min(most, bytes - begin));
}

// The ranks form two binary trees. The first rank of a range is its root, and the two halves of the
// rest are its subtrees.
std::vector<Range> halves_of(Range ranks) {
  const int64_t middle = ranks.begin + divide_up(ranks.size(), 2);
  std::vector<Range> halves{{.begin = ranks.begin, .end = middle},
                            {.begin = middle, .end = ranks.end}};
  std::erase_if(halves, [](Range half) { return half.size() == 0; });
  return halves;
}

std::vector<Range> subtrees_below(int rank, int ranks) {
  Range below{.end = ranks};
  while (below.begin <= rank) {
    const auto halves = halves_of(below);
    below = rank < halves[0].end ? halves[0] : halves[1];
    ++below.begin;
  }
  return halves_of(below);
}

void append(Value& value, const Value& later) {
  value.insert(value.end(), later.begin(), later.end());
}

Vote vote_in(const Value& value) { return decode<Vote>(std::string(value.begin(), value.end())); }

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
    const auto machines = all_gather_number(text_fingerprint(machine_name()));
    host_ = static_cast<int>(std::ranges::find(machines, machines[rank()]) - machines.begin());
    spans_hosts_ = std::ranges::count(machines, machines[rank()]) < size();
  }

  [[nodiscard]] std::string transport() const override { return "TCPStore"; }
  [[nodiscard]] bool crosses_hosts_by_store() const override { return spans_hosts(); }
  void barrier() override { combine({}, append); }

  Vote tally(Vote own) override {
    return vote_in(combine(to_store_value(encode(own)), [](Value& value, const Value& later) {
      Vote sum = vote_in(value);
      sum.add(vote_in(later));
      value = to_store_value(encode(sum));
    }));
  }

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
    for_each_value(tensor.nbytes(), most_per_value, [&](size_t begin, size_t count) {
      const auto piece = bytes_of(tensor).subspan(begin, count);
      take(combine(rank() == root ? Value(piece.begin(), piece.end()) : Value(), append), piece);
    });
  }

  void all_gather(const at::Tensor& whole, const at::Tensor& part) override {
    const size_t most = most_per_value / divide_up(size(), 2);
    for_each_value(part.nbytes(), most, [&](size_t begin, size_t count) {
      const auto piece = bytes_of(part).subspan(begin, count);
      const Value all = combine(Value(piece.begin(), piece.end()), append);
      require_size(all, count * size());
      for (size_t other = 0; std::cmp_less(other, size()); ++other) {
        std::ranges::copy(std::span(all).subspan(other * count, count),
                          bytes_of(whole).subspan((other * part.nbytes()) + begin).begin());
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
    for_each_value(tensor.nbytes(), most_per_value, [&](size_t begin, size_t count) {
      const auto piece = bytes_of(tensor).subspan(begin, count);
      store_->set(message_key(rank(), destination, sent_[destination]++),
                  Value(piece.begin(), piece.end()));
    });
  } catch (const c10::DistError& error) {
    fail_without_store(error);
  }

  void receive(const at::Tensor& tensor, int source) override try {
    require_in_step();
    for_each_value(tensor.nbytes(), most_per_value, [&](size_t begin, size_t count) {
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

  static void require_size(const Value& value, size_t bytes) {
    if (value.size() != bytes)
      fail("other ranks sent {} bytes where this one expected {}", value.size(), bytes);
  }

  static void take(const Value& value, Bytes target) {
    require_size(value, target.size());
    std::ranges::copy(value, target.begin());
  }

  // The store's own wait can be neither cancelled nor told that a rank has left. One thread serves
  // all ranks, so a rank that has waited long asks rarely.
  std::vector<Value> await(const std::vector<std::string>& keys, std::optional<int> peer = {}) {
    using namespace std::chrono_literals;
    const auto start = std::chrono::steady_clock::now();
    const auto are_posted = [&] {
      if (store_->check(keys)) return true;
      const Seconds waited = std::chrono::steady_clock::now() - start;
      std::this_thread::sleep_for(std::clamp<Seconds>(waited / 16, 20us, 4ms));
      return false;
    };
    wait_for(are_posted, peer);
    return store_->multiGet(keys);
  }

  // Merges the ranks' values in rank order. Each rank posts its subtree's result and reads the two
  // trees', so it reads at most four keys, however many ranks there are.
  Value combine(Value own, c10::function_ref<void(Value&, const Value&)> merge) try {
    require_in_step();
    const auto key = [&](int64_t number, int64_t root) {
      return fmt::format("{}:{}", number, root);
    };
    const auto results_of = [&](const std::vector<Range>& trees) {
      std::vector<std::string> keys(trees.size());
      std::ranges::transform(trees, keys.begin(),
                             [&](Range tree) { return key(exchanges_, tree.begin); });
      return keys.empty() ? std::vector<Value>() : await(keys);
    };
    for (const Value& below : results_of(subtrees_below(rank(), size()))) merge(own, below);
    store_->set(key(exchanges_, rank()), own);
    auto trees = results_of(halves_of({.end = size()}));
    if (trees.size() > 1) merge(trees[0], trees[1]);
    // A rank that has posted this exchange's value has read the last one's.
    if (exchanges_ > 0) store_->deleteKey(key(exchanges_ - 1, rank()));
    ++exchanges_;
    return std::move(trees[0]);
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
