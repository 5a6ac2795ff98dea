#include "comm/store/rendezvous.hpp"

#include <random>

#include "base/report.hpp"
#include "comm/store/store_board.hpp"
#include "comm/store/store_transport.hpp"

namespace accel::detail {
namespace {

std::string unique_name() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}", random(), random());
}

// A store can hold the keys of an earlier attempt, since torchrun's outlives a restart. So each
// rank greets with a name of its own, and only a reply to that name tells it the keys of this
// attempt. A rank that reaches the server of an earlier attempt gets no reply.
std::string admit_ranks(c10d::Store& store, int ranks, Seconds timeout) {
  std::string session = unique_name();
  std::vector<int> absent;
  for (int rank = 1; rank < ranks; ++rank) absent.push_back(rank);
  const auto has_joined = [&](int rank) {
    if (store.check({fmt::format("{}/joined/{}", session, rank)})) return true;
    if (const auto name = look_up(store, fmt::format("hello/{}", rank))) {
      store.set("welcome/" + *name, to_store_value(session));
    }
    return false;
  };
  const auto all_joined = [&] {
    std::erase_if(absent, has_joined);
    return absent.empty();
  };
  if (poll_until(all_joined, timeout)) return session;
  fail(
      "waited {:g} s for {} to start. Start every machine's ranks with the same main_process_ip "
      "and "
      "main_process_port.",
      timeout.count(), describe_ranks(absent));
}

std::string ask_for_admission(c10d::Store& store, int rank, Seconds timeout) {
  const std::string name = unique_name();
  store.set(fmt::format("hello/{}", rank), to_store_value(name));
  if (!poll_until([&] { return store.check({"welcome/" + name}); }, timeout)) {
    fail("waited {:g} s for rank 0 to start", timeout.count());
  }
  std::string session = store.get_to_str("welcome/" + name);
  store.set(fmt::format("{}/joined/{}", session, rank), to_store_value("yes"));
  return session;
}

// Returns the prefix of this attempt's keys.
std::string meet(const Rendezvous& rendezvous, Seconds timeout) {
  const auto start = std::chrono::steady_clock::now();
  for (;;) {
    const Store store = store_under(open_store(rendezvous.address, "host", timeout), "accel");
    try {
      return "accel/" + (rendezvous.rank == 0
                             ? admit_ranks(*store, rendezvous.ranks, timeout)
                             : ask_for_admission(*store, rendezvous.rank, timeout));
    } catch (const c10::Error& error) {
      // It may have been the server of an attempt that was still ending.
      if (std::chrono::steady_clock::now() - start > timeout) fail_without_store(error);
      forget_open_stores();
    }
  }
}

}  // namespace

StoreConnection connect_store(const Rendezvous& rendezvous, const std::shared_ptr<Watch>& watch) {
  const bool serves = rendezvous.rank == 0 && !rendezvous.is_served;
  if (serves) serve_store(rendezvous.address);
  const std::string prefix = meet(rendezvous, watch->timeout());
  const auto connection = [&](const char* use) {
    return store_under(open_store(rendezvous.address, use, watch->timeout()),
                       fmt::format("{}/{}", prefix, use));
  };
  // All are opened before any rank can be taken for dead.
  const Store board = connection("board");
  Store for_gpus = connection("gpus");
  auto transport = make_store_transport(
      connection("host"), Membership::of_job(rendezvous.rank, rendezvous.ranks, watch));

  if (serves) outlast_other_ranks(board, rendezvous.ranks, rendezvous.patience);
  watch->attach(make_store_board(board, rendezvous.rank, rendezvous.ranks, rendezvous.patience),
                rendezvous.rank, rendezvous.ranks, rendezvous.patience);
  return {.store = std::move(for_gpus), .transport = std::move(transport)};
}

}  // namespace accel::detail
