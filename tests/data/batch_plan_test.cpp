#include "data/batch_plan.hpp"

#include <random>

#include "support/checks.hpp"

namespace accel::tests {
namespace {

using detail::BatchPlan;
using detail::Tail;

std::string batches_of(const BatchPlan& plan) {
  std::string text;
  for (int64_t rank = 0; rank < plan.ranks; ++rank) {
    if (rank > 0) text += " | ";
    for (int64_t round = 0; round < plan.batches_of(rank); ++round) {
      const auto share = plan.share(round, rank);
      for (int64_t row = 0; row < share.rows; ++row) {
        text += fmt::format("{}{}", row == 0 ? "[" : ",", (share.first + row) % plan.samples);
      }
      text += "]";
    }
  }
  return text;
}

TEST(BatchPlan, DealsBatchesAsAccelerateDoes) {
  EXPECT_EQ(batches_of({7, 2, 3}), "[0,1,2][6,0,1] | [3,4,5][2,3,4]");
  EXPECT_EQ(batches_of({7, 2, 3, Tail::Keep}), "[0,1,2][6] | [3,4,5]");
  EXPECT_EQ(batches_of({11, 2, 3}), "[0,1,2][6,7,8] | [3,4,5][9,10,0]");
  EXPECT_EQ(batches_of({11, 2, 3, Tail::Drop}), "[0,1,2] | [3,4,5]");
  EXPECT_EQ(batches_of({2, 2, 3}), "[0,1,0] | [1,0,1]");
  EXPECT_EQ(batches_of({9, 2, 2}), "[0,1][4,5][8,0] | [2,3][6,7][1,2]");
  EXPECT_EQ(batches_of({9, 2, 2, Tail::Keep}), "[0,1][4,5][8] | [2,3][6,7]");
}

TEST(BatchPlan, PadsASamplersBatchesWithWholeEarlyOnes) {
  EXPECT_EQ(batches_of({.samples = 6, .ranks = 2, .batch_ends = {1, 4, 6}}),
            "[0][4,5] | [1,2,3][0]");
}

TEST(BatchPlan, CountsEverySampleFromItsStartOnceOnUpTo1024Ranks) {
  std::mt19937 random(3);
  const auto between = [&](int64_t least, int64_t most) {
    return std::uniform_int_distribution(least, most)(random);
  };
  for (int trial = 0; trial < 600; ++trial) {
    BatchPlan plan{.samples = between(0, 20000),
                   .ranks = trial % 2 == 0 ? between(1, 8) : between(1, 1024),
                   .batch_size = between(1, 16),
                   .tail = static_cast<Tail>(trial % 3)};
    plan.start = trial % 5 == 0 ? between(0, plan.samples) : 0;
    int64_t next = plan.start;
    for (int64_t round = 0; round < plan.rounds(); ++round) {
      ASSERT_EQ(plan.place_after(round), next);
      for (int64_t rank = 0; rank < plan.ranks; ++rank) {
        const auto share = plan.share(round, rank);
        ASSERT_EQ(share.rows, plan.tail == Tail::Keep ? share.real : plan.batch_size);
        ASSERT_TRUE(share.real == 0 || share.first == next);
        next += share.real;
      }
    }
    const int64_t dropped = (plan.samples - plan.start) % (plan.ranks * plan.batch_size);
    ASSERT_EQ(next, plan.samples - (plan.tail == Tail::Drop ? dropped : 0));
  }
}

}  // namespace
}  // namespace accel::tests
