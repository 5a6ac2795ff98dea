// The store's transport in jobs of up to 1,024 ranks, which here are threads.
#include <thread>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include "comm/store/rendezvous.hpp"
#include "comm/store/store_transport.hpp"
#include "scale/counting_store.hpp"
#include "support/checks.hpp"

namespace accel::tests {
namespace {

// The most keys and bytes that any rank takes for the four agreements of a step.
std::pair<int64_t, int64_t> reads_of_a_step(int ranks) {
  const auto shared = c10::make_intrusive<c10d::HashStore>();
  const auto watch = std::make_shared<detail::Watch>(std::chrono::minutes(1));
  Numbers keys(ranks);
  Numbers bytes(ranks);
  const auto run = [&](int rank) {
    const auto store = c10::make_intrusive<CountingStore>(shared);
    const auto group =
        detail::make_store_transport(store, detail::Membership::of_job(rank, ranks, watch));
    store->keys_read = store->bytes = 0;
    for (int agreement = 0; agreement < 4; ++agreement) {
      const auto all =
          group->require_same("backward()", {}, {.sum = 1.0 * rank, .max = 1.0 * rank});
      EXPECT_EQ(all.sum, ranks * (ranks - 1) / 2);
      EXPECT_EQ(all.max, ranks - 1);
    }
    std::tie(keys[rank], bytes[rank]) = std::pair(store->keys_read, store->bytes);
    const std::string stray = fmt::format("rank {}: ", ranks - 2);
    EXPECT_TRUE(refuses([&] { group->require_same(rank == ranks - 2 ? "gather()" : "backward()"); },
                        {stray, "gather()"}));
  };
  {
    std::vector<std::jthread> threads;
    threads.reserve(ranks);
    for (int rank = 0; rank < ranks; ++rank) threads.emplace_back(run, rank);
  }
  return {std::ranges::max(keys), std::ranges::max(bytes)};
}

TEST(StoreReads, DoNotGrowWithTheRanks) {
  const auto few = reads_of_a_step(8);
  fmt::print("at most {} keys and {} bytes for a rank in a step\n", few.first, few.second);
  EXPECT_EQ(few.first, 16);
  EXPECT_EQ(reads_of_a_step(64), few);
  EXPECT_EQ(reads_of_a_step(1024), few);
}

TEST(StoreOfAnEarlierAttempt, LosesTheKeyThatWouldMakeNcclAbortThisOne) {
  const detail::StoreAddress address{.host = "127.0.0.1",
                                     .port = detail::serve_store({.host = "127.0.0.1"})};
  const auto store = detail::open_store(address, "test", detail::Seconds(10));
  store->set("exception_dump", detail::to_store_value("1"));
  const auto watch = std::make_shared<detail::Watch>(detail::Seconds(10));
  detail::connect_store({.address = address, .is_served = true, .patience = watch->timeout()},
                        watch);
  EXPECT_FALSE(store->check({"exception_dump"}));
}

}  // namespace
}  // namespace accel::tests
