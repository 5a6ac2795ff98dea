#include "support/loading.hpp"

namespace accel::tests {
namespace {

namespace samplers = torch::data::samplers;
using MakeSampler = std::function<std::shared_ptr<samplers::Sampler<>>()>;

class Sampler : public LoaderTest {
 protected:
  /// Three epochs over 50 samples, with and without a restart on fewer ranks in the second.
  AssertionResult resumes_exactly(const MakeSampler& make, std::optional<int64_t> steps = {}) {
    const auto start = [&](int data_ranks) {
      restart_on(data_ranks);
      return prepare(at::arange(50), {.batch_size = 12 / data_ranks,
                                      .num_workers = 1,
                                      .seed = 6,
                                      .sampler = make(),
                                      .steps_per_epoch = steps});
    };
    const auto finish = [&](const NumberLoader& loader, Numbers seen) {
      while (loader.epoch() < 3) seen = seen + whole_pass(loader);
      return seen;
    };
    const Numbers unbroken = finish(start(ranks), {});
    Numbers seen;
    {
      const auto loader = start(ranks);
      seen = whole_pass(loader);
      seen = seen + whole_pass(loader, 1, Then::SaveAndBreak);
    }
    const auto loader = start(1);
    accelerator->resume();
    seen = finish(loader, seen);
    return AssertionResult(seen == unbroken) << ::testing::PrintToString(std::pair(seen, unbroken));
  }
};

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

TEST_F(Sampler, OfRankZeroOrdersAllRanks) {
  const auto sampler = std::make_shared<Rotation>(10, 3 + rank);
  EXPECT_EQ(whole_pass(prepare(at::arange(10), {.batch_size = 2, .sampler = sampler})),
            numbers_of(at::arange(10).roll(-3)));
  EXPECT_TRUE(refuses([&] { own_pass(prepare(at::arange(4), {.sampler = sampler})); },
                      {"the sampler chose index", "4 samples"}));
}

TEST_F(Sampler, ThatIsDistributedIsNotSplitTwice) {
  const auto sampler = std::make_shared<samplers::DistributedRandomSampler>(24, ranks, rank);
  EXPECT_TRUE(refuses([&] { prepare(at::arange(24), {.sampler = sampler}); }, {"pre_sharded"}));
  const auto loader =
      prepare(at::arange(24), {.batch_size = 2, .pre_sharded = true, .sampler = sampler});
  const Numbers first_epoch = whole_pass(loader);
  EXPECT_EQ(sorted(first_epoch), count_to(24));
  EXPECT_NE(whole_pass(loader), first_epoch);
}

// Each pass has another order, which only its count of passes tells.
struct Shifting : samplers::Sampler<> {
  Shifting(int64_t samples, bool saves) : length(samples), saves_position(saves) {}
  void reset(std::optional<size_t> /*new_size*/) override {
    shift = 7 * ++passes;
    position = 0;
  }
  std::optional<std::vector<size_t>> next(size_t batch_size) override {
    std::vector<size_t> batch;
    while (batch.size() < batch_size && position != length)
      batch.push_back((position++ + shift) % 50);
    return batch.empty() ? std::nullopt : std::optional(batch);
  }
  void save(torch::serialize::OutputArchive& archive) const override {
    archive.write("counts", at::tensor({passes, position}));
  }
  void load(torch::serialize::InputArchive& archive) override {
    at::Tensor counts;
    archive.read("counts", counts);
    passes = counts[0].item<int64_t>();
    if (saves_position) position = counts[1].item<int64_t>();
  }

  int64_t length;
  bool saves_position;
  int64_t passes = 0, position = 0, shift = 0;
};

TEST_F(Sampler, WithStateResumesExactlyOnAnotherNumberOfRanks) {
  EXPECT_TRUE(resumes_exactly([] { return std::make_shared<Shifting>(50, true); }));
  EXPECT_TRUE(resumes_exactly([] { return std::make_shared<Shifting>(50, false); }));
  EXPECT_TRUE(resumes_exactly([] { return std::make_shared<samplers::RandomSampler>(50); }));
  EXPECT_TRUE(
      resumes_exactly([] { return std::make_shared<WeightedRandomSampler>(at::arange(50)); }));
  EXPECT_TRUE(
      resumes_exactly([] { return std::make_shared<LengthBucketSampler>(at::arange(50), 12); }));
}

TEST_F(Sampler, ThatNeverEndsIsDrawnFromOnlyAsNeeded) {
  EXPECT_TRUE(resumes_exactly([] { return std::make_shared<Shifting>(-1, true); }, 3));
  restart_with();
  const auto endless = std::make_shared<Shifting>(-1, true);
  const auto loader = prepare(at::arange(50), {.batch_size = 100, .sampler = endless});
  EXPECT_EQ(std::ssize(whole_pass(loader, 2)), 200 * ranks);
  EXPECT_LE(endless->position, 300 * ranks);
  EXPECT_TRUE(refuses([&] { (void)loader.size(); }, {"steps_per_epoch"}));
}

TEST_F(Sampler, KeepsItsOrderWhenTheLoaderIsAskedForItsSize) {
  const auto loader =
      prepare(at::arange(50), {.batch_size = 4, .sampler = std::make_shared<Shifting>(50, true)});
  const int64_t size = loader.size();
  Numbers seen;
  int64_t batches = 0;
  for (const auto& batch : loader) {
    seen = seen + numbers_of(accelerator->gather_for_metrics(batch));
    EXPECT_EQ(loader.size(), size);
    ++batches;
  }
  EXPECT_EQ(batches, size);
  EXPECT_EQ(seen, numbers_of(at::arange(50).roll(-7)));
}

struct Growing : samplers::SequentialSampler {
  using SequentialSampler::SequentialSampler;
  std::optional<std::vector<size_t>> next(size_t /*batch_size*/) override {
    return SequentialSampler::next(++size);
  }
  size_t size = 0;
};

TEST_F(Sampler, MayChooseTheSizesOfBatches) {
  Numbers sizes;
  for (const auto& batch : prepare(at::arange(28), {.sampler = std::make_shared<Growing>(28)}))
    sizes = sizes + accelerator->gather_object(batch.size(0));
  std::erase(sizes, 0);
  EXPECT_EQ(sizes, numbers_of(at::arange(1, 8)));
}

TEST_F(Sampler, ByWeightDrawsInProportionAndRefusesBadWeights) {
  const auto weights = at::tensor({0., 1., 3., 0.});
  const auto sampler = std::make_shared<WeightedRandomSampler>(
      weights, WeightedRandomSamplerOptions{.num_samples = 8000});
  const Numbers seen =
      whole_pass(prepare(at::arange(4), {.batch_size = 1000, .seed = 0, .sampler = sampler}));
  EXPECT_TRUE(close(at::tensor(seen).bincount({}, 4).to(at::kDouble) / 2000, weights, 0.06));

  WeightedRandomSampler once(weights, {.num_samples = 2, .replacement = false});
  auto drawn = once.next(9).value_or(std::vector<size_t>());
  std::ranges::sort(drawn);
  EXPECT_EQ(drawn, (std::vector<size_t>{1, 2}));
  EXPECT_TRUE(refuses([&] { WeightedRandomSampler(weights, {.replacement = false}); }, {"only 2"}));
  EXPECT_TRUE(refuses([&] { WeightedRandomSampler{weights - 1}; }, {"weight 0 is -1"}));
}

TEST_F(Sampler, ByLengthYieldsEachSampleOnceInBatchesOfSimilarLengths) {
  const auto lengths = at::arange(127) % 10;
  const auto loader =
      prepare(at::arange(127), {.batch_size = 12,
                                .split_batches = true,
                                .seed = 0,
                                .sampler = std::make_shared<LengthBucketSampler>(lengths, 12)});
  const Numbers seen = whole_pass(loader);
  EXPECT_EQ(sorted(seen), count_to(127));
  const auto batches = lengths.index_select(0, at::tensor(seen)).slice(0, 0, 120).view({-1, 12});
  EXPECT_LE((batches.amax(1) - batches.amin(1)).max().item<int>(), 2);
  const Numbers shortest = numbers_of(batches.amin(1));
  EXPECT_NE(shortest, sorted(shortest));
}

}  // namespace
}  // namespace accel::tests
