#include <ATen/CPUGeneratorImpl.h>

#include <csignal>

#include "support/loading.hpp"

namespace accel::tests {
namespace {

using Loader = LoaderTest;

TEST_F(Loader, CountsEachRowOnceWhateverIsLeftForTheLastRound) {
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

TEST_F(Loader, GivesBatchKToRankKModuloTheRanksAndSpreadsTheRest) {
  const int64_t full = 3 * int64_t{ranks};
  Numbers expected = numbers_of(at::arange(3) + (3 * rank));
  if (rank < 2) expected.push_back(full + rank);
  if (ranks == 1) expected.push_back(full + 1);
  EXPECT_EQ(own_pass(prepare(at::arange(full + 2), {.batch_size = 3})), expected);
}

TEST_F(Loader, SplitBatchesKeepsTheGlobalBatch) {
  const auto loader = prepare(at::arange(30), {.batch_size = 12, .split_batches = true});
  EXPECT_EQ(loader.size(), 3);
  EXPECT_EQ(numbers_of(accelerator->gather(*loader.begin())), count_to(12));
  EXPECT_EQ(whole_pass(loader), count_to(30));
}

TEST_F(Loader, WithEvenBatchesPadsWholeBatchesAndTellsWhichAreReal) {
  const auto loader = prepare(at::arange(13) + 1, {.batch_size = 4, .even_batches = true});
  auto sum = at::zeros({}, at::kLong);
  Numbers gathered;
  for (const auto& batch : loader) {
    EXPECT_EQ(batch.size(0), loader.real_rows() > 0 ? loader.real_rows() : 4);
    sum += batch.slice(0, 0, loader.real_rows()).sum();
    gathered = gathered + numbers_of(accelerator->gather(batch - 1));
  }
  EXPECT_EQ(accelerator->reduce(sum).item<int>(), 13 * 14 / 2);
  EXPECT_EQ(gathered, count_to(13));
  EXPECT_TRUE(refuses([&] { (void)loader.real_rows(); }, {"inside the loop"}));
}

TEST_F(Loader, DropsThePaddingOfObjectsToo) {
  std::vector<std::string> names;
  for (const auto& batch : prepare(at::arange(5), {.batch_size = 2, .even_batches = true})) {
    std::vector<std::string> own;
    for (const int64_t number : numbers_of(batch)) own.emplace_back(number, 'x');
    std::ranges::copy(accelerator->gather_for_metrics(own), std::back_inserter(names));
  }
  EXPECT_EQ(names, (std::vector<std::string>{"", "x", "xx", "xxx", "xxxx"}));
}

TEST_F(Loader, GathersAWholePassAfterItsLoopInTheOrderOfTheData) {
  for (const std::optional<bool> even : {std::optional<bool>(), {true}, {false}}) {
    const Numbers own = own_pass(prepare(at::arange(25), {.batch_size = 4, .even_batches = even}));
    EXPECT_EQ(numbers_of(accelerator->gather_for_metrics(at::tensor(own))), count_to(25));
    EXPECT_EQ(accelerator->gather_for_metrics(own), count_to(25));
  }
  const auto part = accelerator->split_between_processes(at::arange(25));
  EXPECT_EQ(numbers_of(accelerator->gather_for_metrics(part)), count_to(25));
}

TEST_F(Loader, GathersAnyNumberOfResultsPerSampleAndRowsOfAnyLength) {
  for (const auto& batch : prepare(at::arange(2) + 1, {.batch_size = 4})) {
    EXPECT_EQ(numbers_of(accelerator->gather_for_metrics(batch.repeat_interleave(batch))),
              (Numbers{1, 2, 2}));
    const auto longest = batch.max().item<int64_t>();
    const auto rows = at::arange(longest).lt(batch.unsqueeze(1)).to(at::kLong);
    errors_of([&] {
      EXPECT_EQ(numbers_of(accelerator->gather_for_metrics(rows)), (Numbers{1, 0, 1, 1}));
    });
    EXPECT_EQ(accelerator->gather_for_metrics(batch.sum()).numel(), std::min(ranks, 2));
    EXPECT_DOUBLE_EQ(
        accelerator->reduce(batch.to(at::kDouble).mean(), Reduction::Mean).item<double>(), 1.5);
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

TEST_F(Loader, ForgetsAPeekAndSkipsOnlyOnce) {
  const auto loader = prepare(at::arange(40), {.batch_size = 2, .shuffle = true, .seed = 9});
  const Numbers order = whole_pass(loader);
  loader.set_epoch(0);
  if (rank == 0) EXPECT_EQ((*loader.begin())[0].item<int64_t>(), order[0]);
  EXPECT_EQ(loader.epoch(), 0);
  EXPECT_EQ(whole_pass(accelerator->skip_first_batches(loader, 3)),
            Numbers(order.begin() + (int64_t{6} * ranks), order.end()));
  EXPECT_EQ(sorted(whole_pass(loader)), count_to(40));
}

TEST_F(Loader, SkipsWithinTheOrderOfThePassThatWasLeft) {
  const auto loader = prepare(at::arange(40), {.batch_size = 2, .shuffle = true});
  const Numbers first = whole_pass(loader, 2);
  EXPECT_EQ(sorted(first + whole_pass(accelerator->skip_first_batches(loader, 2))), count_to(40));
}

TEST_F(Loader, StartsOverInANewOrderAfterABreakAlsoAcrossARestart) {
  const DataLoaderOptions options{
      .batch_size = 12, .shuffle = true, .split_batches = true, .seed = 9};
  Numbers second;
  {
    const auto loader = prepare(at::arange(100), options);
    const Numbers first = whole_pass(loader, 2);
    accelerator->save_state();
    second = whole_pass(loader);
    EXPECT_NE(first, Numbers(second.begin(), second.begin() + 24));
    EXPECT_EQ(sorted(second), count_to(100));
    EXPECT_EQ(loader.epoch(), 1);
  }
  restart_on(1);
  const auto loader = prepare(at::arange(100), options);
  accelerator->resume();
  (void)*loader.begin();
  EXPECT_EQ(whole_pass(loader), second);
}

TEST_F(Loader, KeepsItsPlaceWhenTheJobIsAskedToStop) {
  const DataLoaderOptions options{.batch_size = 2, .shuffle = true, .num_workers = 1, .seed = 1};
  Numbers seen;
  {
    const auto loader = prepare(at::arange(31), options);
    EXPECT_FALSE(accelerator->should_stop());
    for (const auto& batch : loader) {
      seen = seen + numbers_of(accelerator->gather_for_metrics(batch));
      if (rank == 0) EXPECT_EQ(std::raise(SIGUSR1), 0);
      if (accelerator->should_stop()) break;
    }
    accelerator->save_state();
    EXPECT_EQ(sorted(seen + whole_pass(loader)), count_to(31));
  }
  restart_with();
  const auto loader = prepare(at::arange(31), options);
  accelerator->resume();
  EXPECT_EQ(sorted(seen + whole_pass(loader)), count_to(31));
}

TEST_F(Loader, WithStepsPerEpochGoesOnWhereItWasAndStartsOverInANewOrder) {
  const DataLoaderOptions options{
      .batch_size = 12, .shuffle = true, .split_batches = true, .seed = 4, .steps_per_epoch = 2};
  const auto order_of = [](int seed) {
    return numbers_of(at::randperm(50, at::detail::createCPUGenerator(seed), at::kLong));
  };
  Numbers seen;
  {
    const auto loader = prepare(at::arange(50), options);
    EXPECT_EQ(loader.size(), 2);
    while (loader.epoch() < 2) seen = seen + whole_pass(loader);
    seen = seen + whole_pass(loader, 1, Then::SaveAndBreak);
  }
  restart_on(1);
  const auto loader = prepare(at::arange(50), options);
  accelerator->resume();
  while (loader.epoch() < 5) seen = seen + whole_pass(loader);
  EXPECT_EQ(seen, order_of(4) + order_of(5));
}

TEST_F(Loader, ShufflesApartFromAnotherUnlessTheyHaveOneSeed) {
  torch::manual_seed(7);
  const auto unshuffled = prepare(at::arange(30), {.batch_size = 2});
  const auto first = prepare(at::arange(30), {.batch_size = 2, .shuffle = true});
  const auto second = prepare(at::arange(30), {.batch_size = 2, .shuffle = true});
  const auto paired = prepare(at::arange(30), {.batch_size = 2, .shuffle = true, .seed = 7});
  const Numbers order = whole_pass(first);
  EXPECT_EQ(whole_pass(paired), order);
  EXPECT_NE(whole_pass(second), order);
}

TEST_F(Loader, DrawnFromByHandResumesWithTheBatchThatNobodyHasLookedAt) {
  const DataLoaderOptions options{.batch_size = 12, .split_batches = true};
  {
    const auto loader = prepare(at::arange(40), options);
    auto next = loader.begin();
    (void)*next;
    ++next;
    accelerator->save_state();
  }
  restart_with();
  const auto loader = prepare(at::arange(40), options);
  const auto next = loader.begin();
  accelerator->resume();
  EXPECT_EQ(numbers_of(accelerator->gather(*next)), numbers_of(at::arange(12, 24)));
}

TEST_F(Loader, ResumesACheckpointOfFormatOneInItsOrder) {
  const Trainer trainer({.loader = {.batch_size = 1, .shuffle = true}});
  errors_of([&] { accelerator->load_state(PROJECT_FOLDER "/tests/checkpoint/fixtures/v1_full"); });
  const auto rows = at::randn({29, 12}, at::detail::createCPUGenerator(1));
  for (const int epoch : {0, 1}) {
    const auto order = at::randperm(29, at::detail::createCPUGenerator(epoch), at::kLong);
    Weights seen;
    for (const auto& batch : trainer.loader) seen.push_back(accelerator->gather_for_metrics(batch));
    EXPECT_TRUE(close(at::cat(seen), rows.index_select(0, order.slice(0, epoch == 0 ? 12 : 0)), 0));
  }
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

TEST_F(Loader, DoesNotSplitPreShardedDataAgainAndWaitsForTheLongestPart) {
  const auto own = at::arange(rank == 1 ? 0 : 3 + (4 * rank)) + (100 * rank);
  const auto loader = prepare(own, {.batch_size = 2, .pre_sharded = true});
  EXPECT_EQ(loader.size(), ranks == 2 ? 2 : 2 * ranks);
  EXPECT_EQ(sorted(whole_pass(loader)), accelerator->gather_object(numbers_of(own)));

  const auto dropping =
      prepare(at::arange(3 + rank), {.batch_size = 2, .drop_last = true, .pre_sharded = true});
  EXPECT_EQ(own_pass(dropping), count_to(2));
}

TEST_F(Loader, SavesWhileSomeRanksHaveFinishedTheirPart) {
  const auto own = at::arange(2 + (3 * rank)) + (100 * rank);
  const auto train = [&](int64_t stops_after) {
    restart_with();
    const auto loader = prepare(own, {.even_batches = false, .pre_sharded = true});
    accelerator->resume();
    Numbers seen;
    accelerator->join_uneven_inputs([&] {
      for (const auto& batch : loader) {
        seen = seen + numbers_of(batch);
        if (std::ssize(seen) == stops_after) accelerator->save_state();
      }
    });
    EXPECT_EQ(loader.epoch(), 1);
    return seen;
  };
  const int64_t saved_after = ranks == 1 ? 1 : 4;
  EXPECT_EQ(train(saved_after), numbers_of(own));
  EXPECT_EQ(train(-1), numbers_of(own.slice(0, saved_after)));
}

TEST_F(Loader, DispatchesFromRankZeroAlone) {
  const auto loader =
      prepare(at::arange(rank == 0 ? 23 : 0),
              {.batch_size = 3, .shuffle = true, .dispatch_batches = true, .seed = 2});
  const auto plain = prepare(at::arange(23), {.batch_size = 3, .shuffle = true, .seed = 2});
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
