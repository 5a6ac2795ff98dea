#include <set>

#include "support/loading.hpp"

namespace accel::tests {
namespace {

using Streams = LoaderTest;

struct Counter {
  int64_t end = 0;
  int64_t position = 0;
  std::optional<int64_t> next() {
    return position < end ? std::optional(position++) : std::nullopt;
  }
  void reset() { position = 0; }
};

// Yields every `ranks`-th number below `end`, plus 1000 for each epoch.
struct Divided {
  void reset(const StreamContext& context) {
    position = context.rank;
    stride = context.ranks;
    base = 1000 * context.epoch;
  }
  std::optional<int64_t> next() {
    ++*reads;
    return position < end ? std::optional(base + std::exchange(position, position + stride))
                          : std::nullopt;
  }
  int64_t end = 0;
  std::shared_ptr<std::atomic<int64_t>> reads = std::make_shared<std::atomic<int64_t>>();
  int64_t position = 0, stride = 1, base = 0;
};

struct DividedWithState : Divided {
  [[nodiscard]] StateDict state_dict() const { return {{"position", position}}; }
  void load_state_dict(const StateDict& state) { position = state.at("position").toInt(); }
};

// It cannot start over, and saves itself as LibTorch's classes do.
struct Endless {
  [[nodiscard]] std::optional<int64_t> next() const { return position.add_(1).item<int64_t>() - 1; }
  void save(torch::serialize::OutputArchive& archive) const { archive.write("at", position); }
  void load(torch::serialize::InputArchive& archive) { archive.read("at", position); }
  at::Tensor position = at::zeros({}, at::kLong);
};

TEST_F(Streams, AreReadByRankZeroAloneUnlessAllAreToldTo) {
  for (const int64_t length : {0, 1, 24, 29}) {
    for (const std::optional<bool> dispatch : {std::optional<bool>(), {false}}) {
      const auto loader =
          prepare(Counter{.end = !dispatch && rank > 0 ? 0 : length},
                  {.batch_size = 2, .dispatch_batches = dispatch, .num_workers = 1});
      EXPECT_EQ(whole_pass(loader), count_to(length));
      EXPECT_EQ(whole_pass(loader), count_to(length));
      EXPECT_TRUE(refuses([&] { (void)loader.size(); }, {"has no size()"}));
    }
  }
}

TEST_F(Streams, ThatEndEarlyOnOneRankDoNotHangTheOthers) {
  for (const int64_t first : {0, 3}) {
    const auto loader =
        prepare(Counter{.end = rank == 0 ? first : 9}, {.batch_size = 2, .pre_sharded = true});
    EXPECT_EQ(std::ssize(whole_pass(loader)), first + (9 * int64_t{ranks - 1}));
  }
}

TEST_F(Streams, ResumeWithExactlyTheRestOnAnyNumberOfRanks) {
  const auto expect_rest = [&](const auto& stream, bool pre_sharded, int before, int after,
                               int batches) {
    SCOPED_TRACE(fmt::format("{} {} {} {}", pre_sharded, before, after, batches));
    const DataLoaderOptions options{.batch_size = 3, .pre_sharded = pre_sharded, .num_workers = 2};
    restart_on(before);
    const Numbers seen = whole_pass(prepare(stream, options), batches, Then::SaveAndBreak);
    const int64_t rest = stream.end - std::ssize(seen);
    restart_on(after);
    *stream.reads = 0;
    const auto loader = prepare(stream, options);
    accelerator->resume();
    EXPECT_EQ(sorted(seen + whole_pass(loader)), count_to(stream.end));
    if constexpr (requires { stream.state_dict(); })
      EXPECT_LE(accelerator->gather(at::tensor(stream.reads->load())).sum().template item<int>(),
                rest + ranks);
    EXPECT_EQ(sorted(whole_pass(loader)), numbers_of(at::arange(stream.end) + 1000));
  };
  for (const bool pre_sharded : {false, true}) {
    for (const auto& [before, after] :
         std::set<std::pair<int, int>>{{ranks, ranks}, {ranks, 1}, {1, ranks}}) {
      expect_rest(Divided{.end = 29}, pre_sharded, before, after, 2);
      expect_rest(DividedWithState{{.end = 29}}, pre_sharded, before, after, 2);
      expect_rest(DividedWithState{{.end = 5 * int64_t{before}}}, pre_sharded, before, after, 2);
    }
  }
}

TEST_F(Streams, WithoutResetLoseNothingThatWasReadAheadAtABreakOrARestart) {
  const DataLoaderOptions options{.batch_size = 12, .split_batches = true, .num_workers = 2};
  Numbers seen;
  {
    const auto loader = prepare(Endless(), options);
    (void)*loader.begin();
    for (int pass = 0; pass < 3; ++pass) seen = seen + whole_pass(loader, 2);
    accelerator->save_state();
  }
  restart_on(1);
  const auto loader = prepare(Endless(), options);
  accelerator->resume();
  EXPECT_EQ(seen + whole_pass(loader, 1), count_to(84));
}

TEST_F(Streams, MayAlsoBeRegisteredForCheckpointing) {
  Numbers seen;
  for (const int data_ranks : {ranks, 1}) {
    restart_on(data_ranks);
    const auto stream = std::make_shared<Endless>();
    accelerator->register_for_checkpointing(*stream);
    const auto loader = prepare(stream, {.batch_size = 12, .split_batches = true});
    accelerator->resume();
    seen = seen + whole_pass(loader, 2, Then::SaveAndBreak);
  }
  EXPECT_EQ(seen, count_to(48));
}

TEST_F(Streams, ThatAreEndlessAreCutIntoEpochsAndNoPartStarves) {
  const DataLoaderOptions options{.batch_size = 1, .pre_sharded = true, .steps_per_epoch = 260};
  const DividedWithState stream{{.end = int64_t{1} << 40}};
  Numbers seen = whole_pass(prepare(stream, options), 1, Then::SaveAndBreak);
  restart_on(1);
  const auto loader = prepare(stream, options);
  accelerator->resume();
  while (loader.epoch() < ranks) seen = seen + whole_pass(loader);
  EXPECT_EQ(std::ssize(seen), (261 * ranks) - 1);
  const std::set distinct(seen.begin(), seen.end());
  EXPECT_EQ(distinct.size(), seen.size());
  for (int64_t number = 0; number < 200 * int64_t{ranks}; ++number)
    ASSERT_TRUE(distinct.contains(number));
}

struct Chunks : torch::data::datasets::ChunkDataReader<int64_t> {
  using BatchType = ChunkType;
  ChunkType read_chunk(size_t index) override {
    return numbers_of(at::arange(7) + (7 * static_cast<int64_t>(index)));
  }
  size_t chunk_count() override { return 3; }
  void reset() override {}
};

struct Ticks : torch::data::datasets::StreamDataset<Ticks, Numbers> {
  Numbers get_batch(size_t count) override {
    const auto first = std::exchange(position, position + static_cast<int64_t>(count));
    return numbers_of(at::arange(first, position));
  }
  [[nodiscard]] std::optional<size_t> size() const override { return 21; }
  int64_t position = 0;
};

TEST_F(Streams, MayBeLibTorchsOwnKinds) {
  namespace data = torch::data;
  using Random = data::samplers::RandomSampler;
  auto chunks = data::datasets::make_shared_dataset<data::datasets::ChunkDataset<Chunks>>(
      Chunks(), Random(0), Random(0), data::datasets::ChunkDatasetOptions(1, 2));
  const data::transforms::Lambda<int64_t> same([](int64_t number) { return number; });
  const auto shuffled = prepare(chunks.map(same), {.batch_size = 2});
  EXPECT_EQ(sorted(whole_pass(shuffled)), count_to(21));
  EXPECT_EQ(sorted(whole_pass(shuffled)), count_to(21));
  const auto ticks = prepare(Ticks().map(same), {.batch_size = 2});
  EXPECT_EQ(ticks.size(), (20 + (2 * ranks)) / (2 * ranks));
  EXPECT_EQ(whole_pass(ticks), count_to(21));
}

struct Transition {
  at::Tensor observation;
  std::string note;
};

struct Simulation {
  static std::optional<Transition> next() {
    return Transition{at::randint(1 << 30, {}, at::kLong), "x"};
  }
};

TEST_F(Streams, ThatDrawRandomNumbersRepeatNoOtherRanksOrLoadersSamples) {
  set_seed(0);
  std::vector<DataLoader<std::vector<Transition>>> loaders;
  for (const bool pre_sharded : {false, false, true}) {
    loaders.push_back(accelerator->prepare(DataLoader(
        Simulation(), {.batch_size = 2, .pre_sharded = pre_sharded, .steps_per_epoch = 2})));
  }
  Numbers seen;
  for (const auto& loader : loaders) {
    for (const auto& batch : loader) {
      for (const Transition& step : batch) seen.push_back(step.observation.item<int64_t>());
    }
  }
  seen = accelerator->gather_object(seen);
  EXPECT_EQ(std::ssize(std::set(seen.begin(), seen.end())), 12 * ranks);
}

struct Failing : Counter {
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): streams need no virtual calls.
  std::optional<int64_t> next() {
    if (position == 17) throw std::runtime_error("the disk is gone");
    return Counter::next();
  }
};

struct Unloadable : DividedWithState {
  static void load_state_dict(const StateDict& /*state*/) {
    throw std::runtime_error("the files have changed");
  }
};

TEST_F(Streams, ThatRefuseTheirStateStopAllRanks) {
  const auto loader = prepare(Unloadable{{{.end = 99}}}, {});
  whole_pass(loader, 1, Then::SaveAndBreak);
  accelerator->load_state();
  EXPECT_TRUE(refuses([&] { own_pass(loader); }, {"the files have changed"}));
}

TEST_F(Streams, ThatFailNameTheSampleOnAllRanks) {
  for (const bool pre_sharded : {false, true}) {
    const Failing stream{{.end = pre_sharded && rank + 1 < ranks ? 5 : 99}};
    const auto loader =
        prepare(stream, {.batch_size = 2, .pre_sharded = pre_sharded, .num_workers = 1});
    EXPECT_TRUE(refuses([&] { own_pass(loader); }, {"sample 17 of the stream: the disk is gone"}));
  }
}

}  // namespace
}  // namespace accel::tests
