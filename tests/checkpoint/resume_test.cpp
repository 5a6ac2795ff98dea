// A run that is stopped and resumed equals one that is not.
#include <deque>
#include <fstream>
#include <random>

#include "formats/torch_file.hpp"
#include "support/trainer.hpp"

namespace accel::tests {
namespace {

using enum ShardingStrategy;
using enum StateDictType;
using namespace torch::optim;

class Resume : public CheckpointTest {
 protected:
  /// Saves after every update, and then goes on from each checkpoint under another seed.
  AssertionResult is_exact(const Options& options, TrainerOptions trainer_options = {},
                           int64_t updates = 9) {
    errors_of([&] { restart_with(options); });
    std::vector<Path> saved;
    Named expected;
    double losses = 0;
    {
      Trainer trainer(trainer_options);
      trainer.train(updates, [&] { saved.push_back(accelerator->save_state()); });
      accelerator->wait_for_save();
      expected = trainer.state();
      losses = trainer.own_losses;
    }
    trainer_options.seed += 100;
    std::string faults;
    for (const Path& checkpoint : saved) {
      errors_of([&] { restart_with(options); });
      Trainer trainer(trainer_options);
      accelerator->load_state(checkpoint);
      trainer.train(updates);
      const auto same = identical(trainer.state(), expected);
      if (!same || trainer.own_losses != losses)
        faults += fmt::format("{}: {}\n", checkpoint.string(), same.message());
    }
    return AssertionResult(faults.empty()) << faults;
  }
};

TEST_F(Resume, IsExactAfterAnyUpdateUnderEveryStrategyAndLayout) {
  for (const auto& [strategy, layout] :
       strategies_and_layouts({NO_SHARD, SHARD_OPTIMIZER, SHARD_GRAD_OP, FULL_SHARD, HYBRID_SHARD},
                              {FULL_STATE_DICT, SHARDED_STATE_DICT})) {
    EXPECT_TRUE(is_exact(
        sharded(strategy, {.gradient_accumulation_steps = 2, .state_dict_type = layout}), {}, 4));
  }
}

TEST_F(Resume, IsExactWhenTrainingGoesOnDuringTheSave) {
  for (const auto& [strategy, layout] : strategies_and_layouts(
           {FULL_SHARD, NO_SHARD, HYBRID_SHARD_ZERO2}, {FULL_STATE_DICT, LOCAL_STATE_DICT})) {
    EXPECT_TRUE(
        is_exact(sharded(strategy, {.state_dict_type = layout, .async_save = true}), {}, 3));
  }
}

TEST_F(Resume, IsExactWithShardsInHostMemory) {
  if (device().is_cpu()) GTEST_SKIP() << "needs a GPU";
  EXPECT_TRUE(is_exact(sharded(FULL_SHARD, {.async_save = true, .offload_params = true}), {}, 3));
  EXPECT_TRUE(is_exact(sharded(SHARD_OPTIMIZER, {.offload_optimizer = true}), {}, 3));
}

TEST_F(Resume, IsExactForEachOfLibTorchsOptimizers) {
  for (const auto& make : {MakeOptimizer(make_sgd), maker<SGD>(SGDOptions(0.01)),
                           maker<Adam>(AdamOptions().amsgrad(true)),
                           maker<Adagrad>(AdagradOptions(0.01).lr_decay(0.1)),
                           maker<RMSprop>(RMSpropOptions(0.001).momentum(0.5).centered(true))}) {
    EXPECT_TRUE(is_exact(sharded(FULL_SHARD), {.make_optimizer = make}, 2));
  }
}

TEST_F(Resume, IsExactWithMastersAndAScalerThatMoves) {
  const GradScalerOptions scaler{.init_scale = 1e6, .growth_interval = 2, .backoff_interval = 2};
  for (const auto strategy : {NO_SHARD, SHARD_GRAD_OP, FULL_SHARD}) {
    if (strategy == SHARD_GRAD_OP && !detail::runs_slow_tests()) continue;
    EXPECT_TRUE(is_exact(sharded(strategy, {.mixed_precision = PrecisionType::FP16,
                                            .amp_level = AmpLevel::O2,
                                            .scaler = scaler}),
                         {}, strategy == NO_SHARD ? 14 : 10));
  }
}

TEST_F(Resume, IsExactForStateThatDiffersBetweenRanks) {
  EXPECT_TRUE(is_exact({.broadcast_buffers = false,
                        .comm_hook = DDPCommunicationHookType::POWER_SGD,
                        .power_sgd_rank = 1,
                        .power_sgd_start = 2},
                       {}, 5));
}

TEST_F(Resume, IsExactForEveryKindOfLoader) {
  const auto sampler = std::make_shared<torch::data::samplers::RandomSampler>(29);
  for (const DataLoaderOptions& loader : std::vector<DataLoaderOptions>{
           {.batch_size = 4, .shuffle = true, .drop_last = true, .num_workers = 2},
           {.batch_size = 4, .shuffle = true, .dispatch_batches = true},
           {.batch_size = 8, .shuffle = true, .pre_sharded = true},
           {.batch_size = 4, .sampler = sampler}}) {
    EXPECT_TRUE(is_exact({}, {.loader = loader}, 5));
  }
}

// Not one of the five, so it is saved by its own save().
struct OwnAdam : Adam, ElementWiseOptimizer {
  using Adam::Adam;
};

TEST_F(Resume, IsExactForAnOptimizerOfTheProgramsOwn) {
  const TrainerOptions own{.make_optimizer = maker<OwnAdam>(AdamOptions(0.01))};
  EXPECT_TRUE(is_exact({}, own, 2));
  EXPECT_TRUE(is_exact(sharded(FULL_SHARD), own, 2));
  if (ranks == 1) return;
  restart_with();
  const Trainer whole(own);
  EXPECT_TRUE(
      refuses([&] { accelerator->resume(); }, {"optimizer.bin", "sharded over", "resharded"}));
}

TEST_F(Resume, RestoresLbfgsAPlateauSchedulerAndAWeightOutsideAnyModel) {
  const auto run = [&](int steps_before_save) {
    restart_with();
    const auto point = torch::tensor({-1.0, 2.0}, at::dtype(at::kDouble).requires_grad(true));
    LBFGS lbfgs({point}, LBFGSOptions(0.3).max_iter(2));
    ReduceLROnPlateauScheduler plateau(lbfgs, ReduceLROnPlateauScheduler::min, 0.5, 2);
    const auto optimizer = accelerator->prepare(lbfgs);
    const auto scheduler = accelerator->prepare(plateau);
    int step = 0;
    accelerator->register_for_checkpointing(step);
    accelerator->resume();
    while (step < 8) {
      optimizer.step([&] {
        optimizer.zero_grad();
        auto loss = (1 - point[0]).square() + (point[1] - point[0].square()).square();
        accelerator->backward(loss);
        return loss;
      });
      scheduler.step(step);
      if (++step == steps_before_save) accelerator->save_state();
    }
    return Named{{"point", point.detach()},
                 {"rate", torch::tensor(lbfgs.param_groups()[0].options().get_lr())}};
  };
  const Named expected = run(3);
  EXPECT_LT(expected.at("rate").item<double>(), 0.1);
  EXPECT_TRUE(identical(run(0), expected));
}

struct Counting {
  std::optional<int64_t> next() { return at < 40 ? std::optional(at++) : std::nullopt; }
  void reset() { at = 0; }
  int64_t at = 0;
};

TEST_F(Resume, CarriesOnInAStreamAndInsideALoop) {
  const auto loader = accelerator->prepare(DataLoader(Counting(), {.batch_size = 2}));
  Numbers seen;
  int batches = 0;
  for (const auto& batch : loader) {
    std::ranges::copy(numbers_of(accelerator->gather_for_metrics(batch)), std::back_inserter(seen));
    if (++batches == 2) accelerator->save_state();
    if (batches != 4) continue;
    accelerator->load_state();
    seen.resize(size_t{4} * ranks);
  }
  EXPECT_EQ(seen, count_to(40));
  EXPECT_EQ(loader.epoch(), 1);
}

TEST_F(Resume, SkipsNothingTwiceAndForgetsThePlaceInAnotherEpoch) {
  const auto loader = accelerator->prepare(DataLoader(at::arange(12 * ranks), {.batch_size = 1}));
  const auto batches_left = [&] { return std::ranges::distance(loader.begin(), loader.end()); };
  accelerator->skip_first_batches(loader, 5);
  accelerator->save_state();
  accelerator->load_state();
  loader.set_epoch(0);
  EXPECT_EQ(batches_left(), 7);
  EXPECT_EQ(batches_left(), 12);
  accelerator->load_state();
  accelerator->skip_first_batches(loader, 5);
  EXPECT_EQ(batches_left(), 7);
  accelerator->load_state();
  loader.set_epoch(1);
  EXPECT_EQ(batches_left(), 12);

  restart_with();
  const auto longer = accelerator->prepare(DataLoader(at::arange(99), {}));
  EXPECT_TRUE(refuses([&] { accelerator->resume(); }, {"sampler.bin", "there are now 99"}));
}

TEST_F(Resume, RefusesToSaveGradientsThatAwaitAnUpdate) {
  restart_with({.gradient_accumulation_steps = 2});
  const Trainer trainer;
  const auto save = [&] { accelerator->save_state(); };
  for (const char* reason :
       {"inside an accumulation window", "between backward() and optimizer.step()"}) {
    const auto scope = accelerator->accumulate();
    accelerator->backward(trainer.model(on_device(torch::ones({2, 12}))).sum());
    EXPECT_TRUE(refuses(save, {"save_state()", reason}));
  }
  trainer.optimizer.step();
  accelerator->summon_full_params(trainer.model,
                                  [&] { EXPECT_TRUE(refuses(save, {"summon_full_params"})); });
  EXPECT_EQ(listing(folder), "");
  EXPECT_EQ(accelerator->save_state(), folder / "checkpoints/checkpoint_0");
}

struct Tally {
  [[nodiscard]] StateDict state_dict() const {
    return {{"counts", counts}, {"none", none}, {"pair", pair}};
  }
  void load_state_dict(const StateDict& state) {
    counts = state.at("counts").toIntVector();
    none = state.at("none").toDoubleVector();
    pair = state.at("pair").to<decltype(pair)>();
  }
  Numbers counts;
  std::vector<double> none;
  std::tuple<std::string, bool> pair;
};

TEST_F(Resume, RestoresEachKindOfRegisteredObject) {
  Tally tally{.counts = {1, -(int64_t{1} << 50)}, .none = {}, .pair = {"a\n\xc3\xa9", true}};
  auto average = make_mlp(1);
  torch::data::samplers::RandomSampler sampler(9);
  uint64_t large = std::numeric_limits<uint64_t>::max();
  float best = std::numeric_limits<float>::infinity();
  std::string run = "first";
  auto tensor = at::arange(6).view({2, 3}).t();
  accelerator->register_for_checkpointing(tally, average, sampler, large, best, run, tensor);
  sampler.next(4);
  accelerator->save_state();
  const auto rest = sampler.next(9);

  tally = {.counts = {}, .none = {1}, .pair = {}};
  average = make_mlp(2);
  large = 0;
  best = 0;
  run.clear();
  const auto alias = tensor.zero_().t();
  accelerator->load_state();
  EXPECT_EQ(tally.counts, (Numbers{1, -(int64_t{1} << 50)}));
  EXPECT_TRUE(tally.none.empty());
  EXPECT_EQ(tally.pair, std::tuple("a\n\xc3\xa9", true));
  EXPECT_TRUE(match(average->parameters(), make_mlp(1)->parameters(), 0));
  EXPECT_EQ(sampler.next(9), rest);
  EXPECT_EQ(std::tuple(large, best, run),
            std::tuple(~uint64_t{0}, std::numeric_limits<float>::infinity(), "first"));
  EXPECT_EQ(numbers_of(alias.flatten()), count_to(6));

  restart_with();
  accelerator->register_for_checkpointing(tally, average, sampler, run, best, large, tensor);
  EXPECT_TRUE(
      refuses([&] { accelerator->load_state(); }, {"custom_checkpoint_3.pkl", "same order"}));
}

TEST_F(Resume, RestoresRandomEnginesAndStandardContainers) {
  std::mt19937 engine(rank);
  std::normal_distribution<double> normal;
  std::vector<double> history(300'000, 0.1);
  Weights rows{at::ones({2}), at::arange(2.0), at::eye(2)};
  std::map<std::string, std::pair<std::optional<int>, std::deque<bool>>> nested{
      {"a", {3, {true, false}}}, {"b", {}}};
  std::set<std::string> names{"x"};
  accelerator->register_for_checkpointing(engine, normal, history, rows, nested, names);
  normal(engine);  // It now holds a second value back.
  accelerator->save_state();
  const auto expected = std::tuple(normal(engine), normal(engine), history, nested, names);
  const Weights expected_rows = std::exchange(rows, Weights(2, at::zeros({2})));
  const at::Tensor alias = rows[0];

  normal(engine);
  history = {1};
  nested = {{"b", {1, {true}}}, {"c", {}}};
  names = {"y", "z"};
  accelerator->load_state();
  EXPECT_TRUE(std::tuple(normal(engine), normal(engine), history, nested, names) == expected);
  EXPECT_TRUE(std::ranges::equal(rows, expected_rows, at::equal));
  EXPECT_TRUE(alias.equal(expected_rows[0]));
}

TEST_F(Resume, FilesFromAHookAreVerifiedAndPrunedWithTheRest) {
  restart_with({.total_limit = 1});
  const std::string name = fmt::format("notes/{}.txt", rank);
  std::string read;
  {
    const auto saving = accelerator->register_save_state_pre_hook([&](const Path& stage) {
      create_directories(stage / "notes");
      std::ofstream(stage / name) << "noted";
    });
    const auto loading = accelerator->register_load_state_pre_hook(
        [&](const Path& from) { read = read_file(from / name); });
    const Path saved = accelerator->save_state();
    accelerator->load_state();
    EXPECT_EQ(read, "noted");
    on_first_rank([&] { flip_byte(saved / name, 0); });
    EXPECT_TRUE(refuses([&] { accelerator->load_state(); }, {"notes/0.txt is damaged"}));
  }
  EXPECT_FALSE(exists(accelerator->save_state() / name));
  EXPECT_EQ(listing(folder / "checkpoints"), "checkpoint_1");
}

TEST_F(Resume, MatchesOptimizerStateByNameAndListsWhatDoesNotFit) {
  const auto reversed = [](const Weights& weights) {
    return make_adamw({weights.rbegin(), weights.rend()});
  };
  Named expected;
  {
    Trainer trainer;
    trainer.train(2);
    accelerator->save_state();
    expected = trainer.state();
  }
  restart_with();
  {
    Trainer trainer({.make_optimizer = reversed});
    EXPECT_TRUE(accelerator->resume());
    EXPECT_TRUE(identical(trainer.state(), expected));
  }
  const auto is_refused = [&](const MakeOptimizer& make, Fragments fragments) {
    restart_with();
    Trainer trainer({.seed = 5, .make_optimizer = make});
    const Named before = trainer.state();
    EXPECT_TRUE(refuses([&] { accelerator->resume(); }, fragments));
    EXPECT_TRUE(identical(trainer.state(), before));
  };
  is_refused(make_sgd, {"optimizer.bin", "another kind of optimizer"});
  is_refused(maker<Adam>(AdamOptions()), {"that of AdamW"});
  is_refused([](const Weights& all) { return make_adamw({all[0], all[1]}); },
             {"unexpected: conv.bias, conv.weight"});

  restart_with();
  EXPECT_TRUE(refuses([&] { accelerator->resume(); }, {"1 model(s), but 0 are prepared"}));
  const torch::nn::ModuleDict other(
      std::vector<std::pair<std::string, std::shared_ptr<torch::nn::Module>>>{
          {"mix", torch::nn::Linear(5, 6).ptr()},
          {"head", torch::nn::LayerNorm(Numbers{2}).ptr()}});
  const auto model = accelerator->prepare(other);
  EXPECT_TRUE(refuses([&] { accelerator->resume(); },
                      {"missing: head.weight, head.bias", "unexpected: conv.bias",
                       "float32[6, 6] in the file but float32[6, 5] here"}));
}

// Accelerate steps a scheduler once per rank in each update.
TEST_F(Resume, CountsASchedulesStepsAsAccelerateDoes) {
  const auto decay = [](int64_t step) { return 1 - (static_cast<double>(step) / 100); };
  SGD sgd({torch::ones({1})}, 0.01);
  LambdaLR schedule(sgd, decay);
  const auto [optimizer, scheduler] = accelerator->prepare(sgd, schedule);
  for (int update = 0; update < 40; ++update) schedule.step();
  const Path saved = accelerator->save_state();
  const auto file = std::make_shared<detail::InputFile>(saved / "scheduler.bin");
  EXPECT_EQ(detail::read_torch_file(file).at("last_epoch").integer(), 40 * ranks);
  for (const bool is_accelerates : {false, true}) {
    if (is_accelerates) {
      on_first_rank([&] {
        for (const char* name : {"accel_manifest.json", "accel_state.bin"}) remove(saved / name);
      });
    }
    accelerator->load_state(saved);
    scheduler.step();
    EXPECT_DOUBLE_EQ(sgd.param_groups()[0].options().get_lr(), 0.0059);
  }
}

TEST_F(Resume, KeepsSeveralModelsAndOptimizersApart) {
  const auto run = [&](uint64_t seed) {
    restart_with(sharded(FULL_SHARD, {.state_dict_type = SHARDED_STATE_DICT}));
    auto first = make_mlp(seed);
    auto second = make_mlp(seed + 1);
    const auto across = make_adamw({first->parameters()[0], second->parameters()[0]});
    const auto rest = make_sgd({second->parameters()[1]});
    const auto [one, two, adamw, sgd] = accelerator->prepare(first, second, *across, *rest);
    for (int update = accelerator->resume() ? 1 : 0; update < 2; ++update) {
      accelerator->backward(loss_of(first, batch_at({update, 0, rank})) +
                            loss_of(second, batch_at({update, 1, rank})));
      adamw.step();
      sgd.step();
      first->zero_grad();
      second->zero_grad();
      if (update == 0) accelerator->save_state();
    }
    const auto weights = accelerator->get_state_dict(two);
    return Named{{"a", accelerator->get_state_dict(one)["0.weight"]},
                 {"b", weights["0.weight"]},
                 {"c", weights["0.bias"]}};
  };
  const Named expected = run(0);
  EXPECT_TRUE(identical(run(7), expected));
}

}  // namespace
}  // namespace accel::tests
