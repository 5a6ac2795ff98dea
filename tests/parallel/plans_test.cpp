#include "parallel/data/plans.hpp"

#include <random>

#include "support/checks.hpp"

namespace accel::tests {
namespace {

Numbers random_sizes(std::mt19937& random) {
  Numbers sizes(random() % 40);
  for (int64_t& size : sizes) size = static_cast<int64_t>(random() % (1U << (random() % 18)));
  return sizes;
}

TEST(BucketPlan, HoldsEachTensorOnceLastFirstAlignedAndWithinTheCap) {
  std::mt19937 random(4);
  for (int trial = 0; trial < 500; ++trial) {
    const Numbers sizes = random_sizes(random);
    const int64_t capacity = std::uniform_int_distribution(1, 100000)(random);
    const auto plan = detail::plan_buckets(sizes, capacity, 16);
    size_t next = sizes.size();
    int64_t end = 0;
    for (const auto& bucket : plan.buckets) {
      ASSERT_TRUE(bucket.elements.size() <= capacity || bucket.members.size() == 1);
      ASSERT_GE(bucket.elements.begin, end);
      for (const size_t member : bucket.members) {
        ASSERT_EQ(member, --next);
        ASSERT_EQ(plan.offsets[member] % 16, 0);
        ASSERT_GE(plan.offsets[member], std::max(end, bucket.elements.begin));
        end = plan.offsets[member] + sizes[member];
      }
      ASSERT_EQ(bucket.elements.end, end);
    }
    ASSERT_EQ(next, 0U);
    ASSERT_EQ(plan.total, end);
  }
}

TEST(Chunks, HoldEachElementOnceAndComeInWholeTurnsOfUpTo1024Ranks) {
  std::mt19937 random(5);
  for (int trial = 0; trial < 200; ++trial) {
    const Numbers sizes = random_sizes(random);
    const int64_t ranks = std::uniform_int_distribution(1, trial % 2 == 0 ? 4 : 1024)(random);
    const int64_t most = int64_t{64} * std::uniform_int_distribution(1, 500)(random);
    const auto chunks = detail::plan_update_chunks(sizes, ranks, most, 64);
    ASSERT_EQ(std::ssize(chunks) % ranks, 0);
    Numbers ends(sizes.size());
    for (const auto& chunk : chunks) {
      int64_t length = 0;
      for (const auto& [tensor, elements] : chunk) {
        ASSERT_EQ(elements.begin, ends[tensor]);
        ASSERT_EQ(elements.begin % 64, 0);
        ends[tensor] = elements.end;
        length += elements.size();
      }
      ASSERT_LE(length, most);
    }
    ASSERT_EQ(ends, sizes);
  }
}

}  // namespace
}  // namespace accel::tests
