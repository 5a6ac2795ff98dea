// The kinds of dataset, sampler and collate function that a loader takes.
#include <set>

#include "support/loading.hpp"

namespace accel::tests {
namespace {

using Source = LoaderTest;
using torch::data::Example;

struct Squares : torch::data::Dataset<Squares> {
  Example<> get(size_t index) override {
    const auto number = at::scalar_tensor(static_cast<int64_t>(index), at::kLong);
    return {number, number * number};
  }
  [[nodiscard]] std::optional<size_t> size() const override { return 10; }
};

struct Noisy {
  static int64_t get(size_t index, at::Generator& generator) {
    if (index == 50) throw std::out_of_range("it is corrupt");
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

TEST_F(Source, IsStackedAsLibTorchWouldWhateverItsSamplesAre) {
  const auto values = at::randn({3, 3}, at::kComplexDouble);
  for (const at::Tensor& odd : {values, values.t(), values.conj(), values.to(at::kComplexFloat)})
    EXPECT_TRUE(detail::stack_samples({values, odd}).equal(at::stack({values, odd})));
  EXPECT_TRUE(detail::stack_samples({at::ones({}).requires_grad_()}).requires_grad());
}

TEST_F(Source, WithSamplesOfSeveralShapesAsksForACollateFunction) {
  struct Ragged {
    static at::Tensor get(size_t index) { return at::ones({static_cast<int64_t>(index % 2)}); }
    static size_t size() { return 16; }
  };
  EXPECT_TRUE(refuses([&] { own_pass(prepare(Ragged(), {.batch_size = 2})); }, {"collate"}));
}

struct Graphs {
  at::Tensor time_major;
  std::vector<std::string> names;
  std::optional<at::Tensor> offsets;
  int64_t count = 0;
};

class Opaque {
 public:
  explicit Opaque(Numbers numbers) : numbers_(std::move(numbers)) {}
  [[nodiscard]] const Numbers& numbers() const { return numbers_; }

 private:
  Numbers numbers_;
};

TEST_F(Source, GivesARankWithoutSamplesAnEmptyBatchOfAnyLayout) {
  const auto collate = [](const std::vector<at::Tensor>& samples) {
    return Graphs{.time_major = at::stack(samples, 1),
                  .names = std::vector<std::string>(samples.size(), "x"),
                  .offsets = at::arange(std::ssize(samples) + 1),
                  .count = std::ssize(samples)};
  };
  for (const bool dispatch : {false, true}) {
    const DataLoader loader(at::ones({1, 5}), {.dispatch_batches = dispatch}, collate);
    const Graphs batch = *accelerator->prepare(loader).begin();
    const int64_t rows = rank == 0 ? 1 : 0;
    EXPECT_EQ(batch.time_major.sizes(), (Numbers{5, rows}));
    EXPECT_EQ(std::ssize(batch.names), rows);
    EXPECT_EQ(batch.offsets.value_or(at::Tensor()).numel(), rows + 1);
    EXPECT_EQ(batch.count, rows);
  }
}

TEST_F(Source, PadsABatchThatItCannotEmptyAndDoesNotCountIt) {
  const auto collate = [](const Weights& samples) {
    return Opaque(numbers_of(at::stack(samples)));
  };
  Numbers seen;
  for (const Opaque& batch : accelerator->prepare(DataLoader(at::arange(13), {}, collate))) {
    EXPECT_FALSE(batch.numbers().empty());
    seen = seen + accelerator->gather_for_metrics(batch.numbers());
  }
  EXPECT_EQ(seen, count_to(13));
  EXPECT_TRUE(refuses([&] { DataLoader(at::arange(1), {.dispatch_batches = true}, collate); },
                      {"cannot send"}));
}

struct Augmented : torch::data::Dataset<Augmented> {
  Example<> get(size_t /*index*/) override {
    return {at::randint(1 << 20, {}, at::kLong), at::zeros({})};
  }
  [[nodiscard]] std::optional<size_t> size() const override { return 20; }
};

struct WithGenerator : torch::data::Dataset<WithGenerator> {
  Example<> get(size_t /*index*/) override { throw Error("the generator was dropped"); }
  static Example<> get(size_t /*index*/, at::Generator& generator) {
    return {at::randint(1 << 20, {}, generator, at::kLong), at::zeros({})};
  }
  [[nodiscard]] std::optional<size_t> size() const override { return 20; }
};

TEST_F(Source, AugmentsEachSampleAlikeWithAnyWorkersRanksAndTransforms) {
  const auto expect_exact = [&](auto dataset) {
    const torch::data::transforms::TensorLambda<> shift(
        [](const at::Tensor& x) { return x + at::randperm(9)[0]; });
    const auto run = [&](int data_ranks, int64_t workers, bool resumes) {
      restart_on(data_ranks);
      set_seed(3);
      const auto loader = accelerator->prepare(
          DataLoader(dataset.map(shift).map(torch::data::transforms::Stack<>()),
                     {.batch_size = 12, .split_batches = true, .num_workers = workers}));
      if (resumes) accelerator->resume();
      Numbers seen;
      while (loader.epoch() < 2) {
        for (const auto& batch : loader) {
          seen = seen + numbers_of(accelerator->gather_for_metrics(batch.data));
          if (seen.size() == 12) accelerator->save_state();
        }
      }
      const auto after = at::rand({});
      set_seed(3);
      EXPECT_TRUE(close(after, at::rand({}), 0));
      return seen;
    };
    const Numbers alone = run(1, 0, false);
    EXPECT_EQ(std::set(alone.begin(), alone.end()).size(), 40U);
    EXPECT_EQ(run(ranks, 2, false), alone);
    EXPECT_EQ(run(ranks, 1, true), Numbers(alone.begin() + 12, alone.end()));
  };
  expect_exact(Augmented());
  expect_exact(WithGenerator());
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
    EXPECT_TRUE(refuses(loop, {"cannot read sample 50: it is corrupt"}));
    EXPECT_EQ(batches, 5);
  }
}

TEST_F(Source, ThatFailsOnOneRankFailsOnAllAtTheSameBatch) {
  for (const bool dispatch : {false, true}) {
    const auto loader = prepare(Noisy{.length = 99},
                                {.batch_size = 5, .dispatch_batches = dispatch, .num_workers = 2});
    int batches = 0;
    int has_cause = 0;
    const auto loop = [&] {
      try {
        for ([[maybe_unused]] const auto& batch : loader) ++batches;
      } catch (const Error& error) {
        try {
          std::rethrow_if_nested(error);
        } catch (const std::out_of_range&) {
          has_cause = 1;
        }
        throw;
      }
    };
    EXPECT_TRUE(refuses(loop, {"cannot read sample 50: it is corrupt"}));
    EXPECT_EQ(batches, 10 / ranks);
    EXPECT_EQ(accelerator->reduce(at::tensor(has_cause)).item<int>(), 1);
  }
}

}  // namespace
}  // namespace accel::tests
