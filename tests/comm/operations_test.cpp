#include "support/checks.hpp"

namespace accel::tests {
namespace {

using Collectives = RankTest;
using torch::data::Example;

TEST_F(Collectives, GatherConcatenatesInRankOrder) {
  const auto whole = at::arange(ranks * 6, at::kFloat).view({-1, 3});
  const auto own = whole.narrow(0, rank * int64_t{2}, 2).t().contiguous().t().requires_grad_();
  const auto gathered = accelerator->gather(own);
  EXPECT_TRUE(close(gathered, whole, 0));
  EXPECT_TRUE(gathered.requires_grad());
  EXPECT_FALSE(accelerator->gather_for_metrics(own).requires_grad());
  EXPECT_EQ(numbers_of(accelerator->gather(at::scalar_tensor(rank))), count_to(ranks));
}

TEST_F(Collectives, ThrowMismatchOnAllRanksAfterWhichTheJobGoesOn) {
  ACCEL_REQUIRE_RANKS(2);
  const auto own = at::ones({rank + 1});
  EXPECT_THROW((void)accelerator->gather(own), Mismatch);
  EXPECT_EQ(accelerator->gather(accelerator->pad_across_processes(own)).size(0), ranks * ranks);
}

TEST_F(Collectives, MainProcessFirstKeepsTheTypeOfAnError) {
  EXPECT_THROW(accelerator->main_process_first([] { throw Damage("cut short"); }), Damage);
  if (ranks == 1) return;
  EXPECT_THROW(accelerator->main_process_first([&] { accelerator->wait_for_everyone(); }),
               Mismatch);
}

TEST_F(Collectives, KeepTheStructureOfNestedTensors) {
  const auto own = at::full({1}, rank);
  using Nested = std::map<std::string, std::tuple<std::vector<at::Tensor>, Example<>>>;
  const Nested nested{{"a", {{own, own + 10}, Example<>(own + 20, own > 0)}}};
  const auto [list, example] = accelerator->gather(nested).at("a");
  EXPECT_TRUE(close(list.at(1), at::arange(ranks) + 10, 0));
  EXPECT_TRUE(close(example.data, at::arange(ranks) + 20, 0));
  EXPECT_TRUE(example.target.equal(at::arange(ranks) > 0));

  const auto sent = accelerator->broadcast(nested, ranks - 1);
  EXPECT_EQ(std::get<1>(sent.at("a")).data.item<int>(), ranks + 19);
  EXPECT_EQ(std::get<0>(accelerator->reduce(nested, Reduction::Min).at("a"))[1].item<int>(), 10);
  EXPECT_EQ(own.item<int>(), rank);
}

TEST_F(Collectives, ReduceWidensIntegersSoThatTheResultIsRight) {
  const auto own = at::full({}, 200 + rank, at::kByte);
  EXPECT_EQ(accelerator->reduce(own).item<int>(), (200 * ranks) + (ranks * (ranks - 1) / 2));
  EXPECT_DOUBLE_EQ(accelerator->reduce(own, Reduction::Mean).item<double>(),
                   200 + ((ranks - 1) / 2.0));
  EXPECT_EQ(accelerator->reduce(own, Reduction::Max).item<int>(), 199 + ranks);
  EXPECT_EQ(accelerator->reduce(at::ones({}, at::kBool)).item<int>(), ranks);
}

TEST_F(Collectives, PadGrowsTensorsToTheLargestSizeOnAnyRank) {
  const auto own = at::ones({2, rank + 1});
  const auto filler = at::full({2, ranks - rank - 1}, -1.0);
  EXPECT_TRUE(close(accelerator->pad_across_processes(own, {.dim = 1, .pad_index = -1}),
                    at::cat({own, filler}, 1), 0));
  EXPECT_TRUE(
      close(accelerator->pad_across_processes(own, {.dim = -1, .pad_index = -1, .pad_first = true}),
            at::cat({filler, own}, 1), 0));
  EXPECT_TRUE(refuses([&] { (void)accelerator->pad_across_processes(own, {.dim = 2}); },
                      {"dim 2", "does not have"}));
}

TEST_F(Collectives, ObjectsMayDifferInSize) {
  using Record = std::map<std::string, std::optional<at::Tensor>>;
  const Record own{{std::string(rank, 'k'), at::arange(rank)}, {"none", std::nullopt}};
  const auto records = accelerator->gather_object(own);
  ASSERT_EQ(std::ssize(records), ranks);
  for (int other = 0; other < ranks; ++other) {
    const auto tensor = records[other].at(std::string(other, 'k')).value_or(at::ones({9}));
    EXPECT_EQ(numbers_of(tensor), count_to(other));
    EXPECT_FALSE(records[other].at("none"));
  }
  EXPECT_EQ(std::ssize(accelerator->gather_object(std::vector<int>(rank))),
            ranks * (ranks - 1) / 2);
  EXPECT_EQ(accelerator->broadcast_object(std::string(rank, 'x'), ranks - 1),
            std::string(ranks - 1, 'x'));
}

TEST_F(Collectives, ASenderThatDoesNotExistIsRefused) {
  EXPECT_TRUE(refuses([&] { (void)accelerator->broadcast(at::ones({1}), 7); }, {"names rank 7"}));
}

TEST_F(Collectives, UnequalShapesAreAnErrorThatListsEachRanksShape) {
  ACCEL_REQUIRE_RANKS(2);
  EXPECT_TRUE(
      refuses([&] { (void)accelerator->gather(at::ones({rank == 0 ? 8 : 5, 128})); },
              {"rank 0: gather(), float32[8, 128]", "float32[5, 128]", "pad_across_processes()"}));
  EXPECT_EQ(accelerator->reduce(at::ones({})).item<int>(), ranks) << "the job can go on";
}

TEST_F(Collectives, ABarrierThatMeetsAGatherIsAnErrorThatNamesBoth) {
  ACCEL_REQUIRE_RANKS(2);
  const auto diverge = [&] {
    if (rank == 0) return accelerator->wait_for_everyone();
    (void)accelerator->gather(at::ones({1}));
  };
  EXPECT_TRUE(refuses(diverge, {"rank 0: wait_for_everyone()", "gather()", "same order"}));
}

}  // namespace
}  // namespace accel::tests
