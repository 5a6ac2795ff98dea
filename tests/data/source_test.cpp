// The kinds of dataset, sampler and collate function that a loader takes.
#include "support/loading.hpp"

namespace accel::tests {
namespace {

using Source = LoaderTest;
using torch::data::Example;
namespace samplers = torch::data::samplers;

struct Squares : torch::data::Dataset<Squares> {
  Example<> get(size_t index) override {
    const auto number = at::scalar_tensor(static_cast<int64_t>(index), at::kLong);
    return {number, number * number};
  }
  [[nodiscard]] std::optional<size_t> size() const override { return 10; }
};

struct Counter {
  int64_t end = 0;
  int64_t position = 0;
  std::optional<int64_t> next() {
    return position < end ? std::optional(position++) : std::nullopt;
  }
  void reset() { position = 0; }
};

struct Noisy {
  static int64_t get(size_t index, at::Generator& generator) {
    if (index == 50) throw Error("sample 50 is corrupt");
    return at::randint(1 << 30, {}, generator, at::kLong).item<int64_t>();
  }
  size_t length = 20;
  [[nodiscard]] size_t size() const { return length; }
};

TEST_F(Source, MayBeALibTorchDatasetWithOrWithoutStack) {
  const auto expect_squares = [&](const DataLoader<Example<>>& loader) {
    std::vector<at::Tensor> targets;
    for (const auto& batch : accelerator->prepare(loader)) {
      targets.push_back(accelerator->gather_for_metrics(batch).target);
    }
    EXPECT_TRUE(close(at::cat(targets), at::arange(10).square(), 0));
  };
  expect_squares(DataLoader(Squares(), {.batch_size = 3}));
  expect_squares(DataLoader(Squares().map(torch::data::transforms::Stack<>()), {.batch_size = 3}));
}

TEST_F(Source, IsCollatedByTheUsersFunction) {
  const auto negate = [](const std::vector<Example<>>& samples) {
    std::vector<at::Tensor> numbers;
    numbers.reserve(samples.size());
    for (const auto& sample : samples) numbers.push_back(-sample.data);
    return at::stack(numbers);
  };
  const auto loader = accelerator->prepare(DataLoader(Squares(), {.batch_size = 4}, negate));
  EXPECT_EQ(whole_pass(loader), numbers_of(-at::arange(10)));
}

TEST_F(Source, WithSamplesOfSeveralShapesAsksForACollateFunction) {
  struct Ragged {
    static at::Tensor get(size_t index) { return at::ones({static_cast<int64_t>(index % 2)}); }
    static size_t size() { return 16; }
  };
  EXPECT_TRUE(refuses([&] { own_pass(prepare(Ragged(), {.batch_size = 2})); }, {"collate"}));
}

TEST_F(Source, MayBeAStreamThatAllRanksReadOrRankZeroAlone) {
  for (const int64_t length : {0, 1, 24, 29}) {
    for (const bool dispatch : {false, true}) {
      const auto loader =
          prepare(Counter{.end = dispatch && rank > 0 ? 0 : length},
                  {.batch_size = 2, .dispatch_batches = dispatch, .num_workers = 1});
      EXPECT_EQ(whole_pass(loader), count_to(length));
      EXPECT_EQ(whole_pass(loader), count_to(length));
      EXPECT_TRUE(refuses([&] { (void)loader.size(); }, {"has no size()"}));
    }
  }
}

TEST_F(Source, ThatEndsEarlyOnOneRankDoesNotHangTheOthers) {
  const auto loader =
      prepare(Counter{.end = rank == 0 ? 3 : 9}, {.batch_size = 2, .pre_sharded = true});
  EXPECT_EQ(std::ssize(whole_pass(loader)), 3 + (9 * (ranks - 1)));
}

TEST_F(Source, GetsTheSameGeneratorsWithAnyNumberOfWorkers) {
  const auto alone = prepare(Noisy(), {.batch_size = 3});
  const Numbers first_epoch = whole_pass(alone);
  EXPECT_EQ(whole_pass(prepare(Noisy(), {.batch_size = 2, .num_workers = 3})), first_epoch);
  EXPECT_NE(whole_pass(alone), first_epoch);
}

TEST_F(Source, ThrowsIntoTheLoopAtTheBatchThatFailed) {
  for (const int64_t workers : {0, 2}) {
    int64_t batches = 0;
    const auto loop = [&] {
      const DataLoader loader(Noisy{.length = 99}, {.batch_size = 10, .num_workers = workers});
      for ([[maybe_unused]] const auto& batch : loader) ++batches;
    };
    EXPECT_TRUE(refuses(loop, {"sample 50 is corrupt"}));
    EXPECT_EQ(batches, 5);
  }
}

TEST_F(Source, ThatFailsOnTheDispatchingRankFailsOnAll) {
  const auto loader = prepare(Noisy{.length = 99}, {.batch_size = 5, .dispatch_batches = true});
  EXPECT_TRUE(refuses([&] { own_pass(loader); }, {"sample 50 is corrupt"}));
}

// Draws from a source that accel cannot seed, and that differs between ranks.
struct Rotation : samplers::SequentialSampler {
  Rotation(size_t size, size_t shift) : SequentialSampler(size), length(size), offset(shift) {}
  std::optional<std::vector<size_t>> next(size_t batch_size) override {
    auto batch = SequentialSampler::next(batch_size);
    if (batch) {
      for (size_t& index : *batch) index = (index + offset) % length;
    }
    return batch;
  }
  size_t length, offset;
};

TEST_F(Source, IsOrderedByRankZerosSampler) {
  const auto sampler = std::make_shared<Rotation>(10, 3 + rank);
  EXPECT_EQ(whole_pass(prepare(at::arange(10), {.batch_size = 2, .sampler = sampler})),
            numbers_of(at::arange(10).roll(-3)));
  EXPECT_TRUE(refuses([&] { own_pass(prepare(at::arange(4), {.sampler = sampler})); },
                      {"the sampler chose index", "4 samples"}));
}

TEST_F(Source, WithADistributedSamplerIsNotSplitTwice) {
  const auto sampler = std::make_shared<samplers::DistributedRandomSampler>(24, ranks, rank);
  EXPECT_TRUE(refuses([&] { prepare(at::arange(24), {.sampler = sampler}); }, {"pre_sharded"}));
  const auto loader =
      prepare(at::arange(24), {.batch_size = 2, .pre_sharded = true, .sampler = sampler});
  const Numbers first_epoch = whole_pass(loader);
  EXPECT_EQ(sorted(first_epoch), count_to(24));
  EXPECT_NE(whole_pass(loader), first_epoch);
}

}  // namespace
}  // namespace accel::tests
