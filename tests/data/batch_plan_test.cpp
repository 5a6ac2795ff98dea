#include "data/batch_plan.hpp"

#include <numeric>
#include <random>

#include "support/checks.hpp"

namespace accel::tests {
namespace {

using detail::BatchPlan;
using detail::Tail;

int64_t draw_between(std::mt19937& random, int64_t least, int64_t most) {
  return std::uniform_int_distribution(least, most)(random);
}

TEST(BatchPlan, DealsTheLastRoundAsTheManualSays) {
  EXPECT_EQ((BatchPlan{4, 2, Tail::Spread}.deal(2)), (Numbers{1, 1, 0, 0}));
  EXPECT_EQ((BatchPlan{4, 2, Tail::Pad}.deal(3)), (Numbers{2, 1, 0, 0}));
  EXPECT_EQ((BatchPlan{4, 2, Tail::Keep}.deal(2)), (Numbers{2, 0, 0, 0}));
  EXPECT_EQ((BatchPlan{4, 2, Tail::Drop}.deal(7)), Numbers());
  EXPECT_EQ((BatchPlan{4, 2, Tail::Spread, /*avoids_single_rows=*/true}.deal(5)),
            (Numbers{3, 2, 0, 0}));
}

TEST(BatchPlan, CountsEverySampleOnceOnUpTo1024Ranks) {
  std::mt19937 random(3);
  for (int trial = 0; trial < 600; ++trial) {
    const BatchPlan plan{.ranks = draw_between(random, 1, trial % 2 == 0 ? 8 : 1024),
                         .batch_size = draw_between(random, 1, 16),
                         .tail = static_cast<Tail>(draw_between(random, 0, 3)),
                         .avoids_single_rows = trial % 3 == 0};
    const int64_t samples = draw_between(random, 0, 5 * plan.round_size());
    int64_t left = samples;
    Numbers batches(plan.ranks);
    for (Numbers rows; !(rows = plan.deal(std::min(left, plan.round_size()))).empty();) {
      const int64_t dealt = std::accumulate(rows.begin(), rows.end(), int64_t{0});
      ASSERT_EQ(dealt, std::min(left, plan.round_size()));
      left -= dealt;
      const bool pairs =
          plan.tail == Tail::Spread && plan.avoids_single_rows && plan.batch_size > 1;
      for (int64_t rank = 0; rank < plan.ranks; ++rank) {
        ASSERT_LE(rows[rank], pairs ? std::max<int64_t>(plan.batch_size, 3) : plan.batch_size);
        ASSERT_FALSE(pairs && dealt > 1 && rows[rank] == 1);
        batches[rank] += plan.tail != Tail::Keep || rows[rank] > 0 ? 1 : 0;
      }
    }
    ASSERT_EQ(left, plan.tail == Tail::Drop ? samples % plan.round_size() : 0);
    const int64_t rank = draw_between(random, 0, plan.ranks - 1);
    ASSERT_EQ(plan.batches_of(rank, samples), batches[rank]);
  }
}

TEST(ReadingPlan, GivesEachPartOneReaderAndEachRankAReaderThatServesIt) {
  std::mt19937 random(5);
  for (int trial = 0; trial < 200; ++trial) {
    const int64_t data_ranks = draw_between(random, 1, 12);
    const int64_t tensor = draw_between(random, 1, 3);
    const int64_t parts = draw_between(random, 1, 16);
    std::vector<int> data_rank_of(data_ranks * tensor * draw_between(random, 1, 2));
    for (int rank = 0; rank < std::ssize(data_rank_of); ++rank)
      data_rank_of[rank] = static_cast<int>(rank / tensor % data_ranks);
    Numbers read;
    for (int rank = 0; rank < std::ssize(data_rank_of); ++rank) {
      const auto own = detail::plan_readers(data_rank_of, rank, parts, /*sends=*/true);
      read.insert(read.end(), own.parts.begin(), own.parts.end());
      const auto reader = detail::plan_readers(data_rank_of, own.reader_of[rank], parts, true);
      ASSERT_EQ(std::ranges::count(reader.served, data_rank_of[rank]), 1);
    }
    std::ranges::sort(read);
    ASSERT_EQ(read, count_to(parts));
  }
}

}  // namespace
}  // namespace accel::tests
