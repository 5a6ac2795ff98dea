#include <ATen/CPUGeneratorImpl.h>

#include "support/loading.hpp"

namespace accel::tests {
namespace {

using Loader = LoaderTest;

TEST_F(Loader, CountsEachRowOnceWhetherOrNotTheLastRoundIsPadded) {
  for (const int64_t rows : {10000, 768, 769, 1, 0}) {
    for (const bool dispatch : {false, true}) {
      const auto loader =
          prepare(at::arange(rows), {.batch_size = 64, .dispatch_batches = dispatch});
      EXPECT_EQ(whole_pass(loader), count_to(rows));
      EXPECT_EQ(loader.size(), (rows + (64L * ranks) - 1) / (64L * ranks));
    }
  }
}

TEST_F(Loader, DropsTheWholeIncompleteRound) {
  const auto loader = prepare(at::arange(50), {.batch_size = 3, .drop_last = true});
  EXPECT_EQ(whole_pass(loader), count_to(50 - (50 % (3 * ranks))));
}

TEST_F(Loader, GivesBatchKToRankKModuloTheRanksAndPadsFromTheStart) {
  const auto loader = prepare(at::arange(11), {.batch_size = 3});
  const auto places = at::arange(loader.size() * ranks * 3).view({-1, ranks, 3}).select(1, rank);
  EXPECT_EQ(own_pass(loader), ranks == 1 ? count_to(11) : numbers_of(places.remainder(11)));
}

TEST_F(Loader, SplitBatchesKeepsTheGlobalBatch) {
  const auto loader = prepare(at::arange(30), {.batch_size = 12, .split_batches = true});
  EXPECT_EQ(loader.size(), 3);
  EXPECT_EQ(numbers_of(accelerator->gather(*loader.begin())), count_to(12));
  EXPECT_EQ(whole_pass(loader), count_to(30));
}

TEST_F(Loader, TellsWhichRowsAreReal) {
  const auto loader = prepare(at::arange(13) + 1, {.batch_size = 4});
  auto sum = at::zeros({}, at::kLong);
  for (const auto& batch : loader) sum += batch.slice(0, 0, loader.real_rows()).sum();
  EXPECT_EQ(accelerator->reduce(sum).item<int>(), 13 * 14 / 2);
  EXPECT_TRUE(refuses([&] { (void)loader.real_rows(); }, {"inside the loop"}));
}

TEST_F(Loader, DropsThePaddingOfObjectsToo) {
  std::vector<std::string> names;
  for (const auto& batch : prepare(at::arange(5), {.batch_size = 2})) {
    std::vector<std::string> own;
    for (const int64_t number : numbers_of(batch)) own.emplace_back(number, 'x');
    std::ranges::copy(accelerator->gather_for_metrics(own), std::back_inserter(names));
  }
  EXPECT_EQ(names, (std::vector<std::string>{"", "x", "xx", "xxx", "xxxx"}));
}

TEST_F(Loader, RefusesMetricsWhosePaddingItCannotFind) {
  ACCEL_REQUIRE_RANKS(2);
  for (const auto& batch : prepare(at::arange(3), {.batch_size = 4})) {
    EXPECT_TRUE(refuses([&] { (void)accelerator->gather_for_metrics(batch.repeat(2)); },
                        {"8 rows for a batch of 4", "real_rows()"}));
  }
}

TEST_F(Loader, ShufflesAnewEachEpochWithRankZerosSeed) {
  torch::manual_seed(40 + rank);
  const auto loader = prepare(at::arange(41), {.batch_size = 4, .shuffle = true});
  const auto state = at::detail::getDefaultCPUGenerator().get_state();
  for (const int epoch : {0, 1, 2}) {
    EXPECT_EQ(loader.epoch(), epoch);
    const auto expected = at::randperm(41, at::detail::createCPUGenerator(40 + epoch), at::kLong);
    EXPECT_EQ(whole_pass(loader), numbers_of(expected));
  }
  EXPECT_TRUE(state.equal(at::detail::getDefaultCPUGenerator().get_state()));
}

TEST_F(Loader, StartsOverAfterABreakAndSkipsOnlyOnce) {
  const auto loader = prepare(at::arange(40), {.batch_size = 2, .shuffle = true, .seed = 9});
  const Numbers order = whole_pass(loader);
  loader.set_epoch(0);
  (void)loader.begin();
  EXPECT_EQ(loader.epoch(), 0);
  EXPECT_EQ(whole_pass(accelerator->skip_first_batches(loader, 3)),
            Numbers(order.begin() + (int64_t{6} * ranks), order.end()));
  EXPECT_EQ(sorted(whole_pass(loader)), count_to(40));
}

TEST_F(Loader, WithUnevenBatchesPadsNothingAndRefusesWhatWouldHang) {
  const auto loader =
      prepare(at::arange((2 * ranks) + 1), {.batch_size = 2, .even_batches = false});
  EXPECT_EQ(loader.size(), rank == 0 ? 2 : 1);
  EXPECT_EQ(sorted(accelerator->gather_object(own_pass(loader))), count_to((2 * ranks) + 1));
  if (ranks > 1) {
    EXPECT_TRUE(refuses([&] { whole_pass(loader); }, {"even_batches=false"}));
  }
}

TEST_F(Loader, DoesNotSplitPreShardedDataAgainAndPadsShortShards) {
  const auto own = at::arange(3 + (4 * rank)) + (100 * rank);
  const auto loader = prepare(own, {.batch_size = 2, .pre_sharded = true});
  EXPECT_EQ(loader.size(), 2 * ranks);
  EXPECT_EQ(sorted(whole_pass(loader)), accelerator->gather_object(numbers_of(own)));

  const auto dropping = prepare(own, {.batch_size = 2, .drop_last = true, .pre_sharded = true});
  EXPECT_EQ(own_pass(dropping), numbers_of(own.slice(0, 0, 2)));
}

TEST_F(Loader, DispatchesFromRankZeroAlone) {
  const auto loader = prepare(at::arange(rank == 0 ? 23 : 0),
                              {.batch_size = 3, .shuffle = true, .dispatch_batches = true});
  const auto plain = prepare(at::arange(23), {.batch_size = 3, .shuffle = true});
  EXPECT_EQ(own_pass(loader), own_pass(plain));
}

TEST_F(Loader, NoticesRanksWithDifferentData) {
  ACCEL_REQUIRE_RANKS(2);
  EXPECT_TRUE(refuses([&] { prepare(at::arange(10 + rank), {}); },
                      {"samples=10", "samples=11", "pre_sharded"}));
}

TEST_F(Loader, KeepsItsEndOfEpochWhileAnotherLoaderRunsInside) {
  const auto outer = prepare(at::arange(3 * ranks), {});
  const auto inner = prepare(at::arange(5), {.batch_size = 2});
  std::string ends;
  for ([[maybe_unused]] const auto& batch : outer) {
    EXPECT_EQ(whole_pass(inner), count_to(5));
    ends += accelerator->end_of_dataloader() ? 'y' : 'n';
  }
  EXPECT_EQ(ends, "nny");
}

TEST_F(Loader, RefusesOptionsThatMakeNoSense) {
  const auto rows = at::arange(8);
  EXPECT_TRUE(refuses([&] { prepare(rows, {.batch_size = 0}); }, {"batch_size is 0"}));
  EXPECT_TRUE(refuses([&] { prepare(rows, {.dispatch_batches = true, .pre_sharded = true}); },
                      {"not both"}));
  if (ranks > 1) {
    EXPECT_TRUE(refuses([&] { prepare(rows, {.batch_size = 5, .split_batches = true}); },
                        {"cannot divide a batch_size of 5"}));
  }
}

}  // namespace
}  // namespace accel::tests
