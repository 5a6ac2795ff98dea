// Checkpoints across numbers of ranks. Each job runs on the first ranks of a launch of four.
#include <accel/mpi.hpp>

#include "support/memory.hpp"
#include "support/trainer.hpp"

namespace accel::tests {
namespace {

using enum ShardingStrategy;
using enum StateDictType;

class Reshard : public CheckpointTest {
 protected:
  void SetUp() override { ACCEL_REQUIRE_RANKS(4); }

  void on_first(int count, const Options& options, const std::function<void(Accelerator&)>& work) {
    accelerator.reset();
    MPI_Comm group = MPI_COMM_NULL;
    MPI_Comm_split(MPI_COMM_WORLD, rank < count ? 0 : MPI_UNDEFINED, rank, &group);
    if (rank < count) {
      {
        Accelerator borrowing(borrow(group), options);
        errors_of([&] { work(borrowing); });
      }
      MPI_Comm_free(&group);
    }
    // MPI's own barrier would spin on the cores that the others need.
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Ibarrier(MPI_COMM_WORLD, &request);
    for (int done = 0; done == 0; std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
      MPI_Test(&request, &done, MPI_STATUS_IGNORE);
    }
    restart_with();
  }

  static Options options_for(ShardingStrategy strategy, int count,
                             StateDictType layout = FULL_STATE_DICT) {
    Options options = sharded(strategy, {.state_dict_type = layout});
    if (count % 2 != 0) options.dp_shard_size.reset();
    return options;
  }
};

TEST_F(Reshard, WeightsAndOptimizerStateKeepTheirBitsOnAnyRanksAndStrategy) {
  const auto strategies = {NO_SHARD,   SHARD_OPTIMIZER, SHARD_GRAD_OP,
                           FULL_SHARD, HYBRID_SHARD,    HYBRID_SHARD_ZERO2};
  std::map<Path, Named> saved;
  for (const auto& [strategy, layout] :
       strategies_and_layouts(strategies, {FULL_STATE_DICT, SHARDED_STATE_DICT})) {
    const Path path = folder / std::to_string(saved.size());
    on_first(2, options_for(strategy, 2, layout), [&](Accelerator& job) {
      Trainer trainer;
      trainer.train(2);
      job.save_state(path);
      saved[path] = trainer.state();
    });
    saved[path] = accelerator->broadcast_object(saved[path]);
  }
  const std::map<int, std::vector<ShardingStrategy>> paired{
      {1, {NO_SHARD}},
      {3, {FULL_SHARD, SHARD_OPTIMIZER}},
      {4, {HYBRID_SHARD, HYBRID_SHARD_ZERO2, SHARD_GRAD_OP}}};
  for (const int count : {1, 3, 4}) {
    for (const auto strategy :
         detail::runs_slow_tests() ? std::vector<ShardingStrategy>(strategies) : paired.at(count)) {
      on_first(count, options_for(strategy, count), [&](Accelerator& job) {
        Trainer trainer({.seed = 9});
        for (const auto& [path, expected] : saved) {
          job.load_state(path);
          EXPECT_TRUE(identical(trainer.state(), expected)) << path << " on " << count;
          trainer.train(3);
        }
      });
    }
  }
}

TEST_F(Reshard, TheLoaderNeitherRepeatsNorSkipsASample) {
  Numbers seen;
  for (const int count : {2, 3, 1, 4}) {
    on_first(count, {.project_dir = folder}, [&](Accelerator& job) {
      set_seed(count);
      const auto loader =
          job.prepare(DataLoader(at::arange(101), {.batch_size = count + 1, .shuffle = true}));
      job.resume();
      int batches = 0;
      for (const auto& batch : loader) {
        std::ranges::copy(numbers_of(job.gather_for_metrics(batch)), std::back_inserter(seen));
        job.save_state();
        if (++batches == 2 && count != 4) break;
      }
    });
  }
  std::ranges::sort(seen);
  EXPECT_EQ(accelerator->broadcast_object(seen), count_to(101));
}

TEST_F(Reshard, StateThatDifferedBetweenRanksIsDividedAsTheProgramSaysOrRefused) {
  Numbers seen{rank, rank + 10};
  const auto make_counter = [] {
    const auto counter = std::make_shared<torch::nn::Module>();
    counter->register_buffer("mean", torch::zeros({1}));
    return counter;
  };
  on_first(2, {.project_dir = folder}, [&](Accelerator& job) {
    const auto model = job.prepare(make_counter());
    model->buffers()[0].fill_(rank + 1);
    job.register_for_checkpointing(seen);
    job.save_state();
  });
  const auto model = accelerator->prepare(make_counter());
  EXPECT_TRUE(accelerator->resume());
  EXPECT_EQ(model->buffers()[0].item<double>(), 1.5);

  restart_with();
  const auto again = accelerator->prepare(make_counter());
  accelerator->register_for_checkpointing(seen);
  EXPECT_TRUE(refuses([&] { accelerator->resume(); },
                      {"differed between the 2 ranks", "register_per_rank_state()"}));

  restart_with();
  const auto last = accelerator->prepare(make_counter());
  accelerator->register_per_rank_state(seen, [&](const std::vector<Numbers>& saved) {
    return Numbers{saved.at(rank % 2).at(rank / 2)};
  });
  accelerator->resume();
  EXPECT_EQ(accelerator->gather_object(seen), (Numbers{0, 1, 10, 11}));
}

TEST_F(Reshard, NewRanksShareARandomStreamOnlyIfTheOldOnesDid) {
  for (const bool apart : {false, true}) {
    on_first(2, {}, [&](Accelerator& job) {
      set_seed(3, {.device_specific = apart});
      job.save_state(folder);
    });
    accelerator->load_state(folder);
    const Numbers draws = numbers_of(accelerator->gather(at::randint(1 << 30, {1}, at::kLong)));
    EXPECT_EQ(std::set(draws.begin(), draws.end()).size(), apart ? ranks : 1);
  }
}

TEST_F(Reshard, PreShardedDataCannotChangeItsRanksInTheMiddleOfAnEpoch) {
  const auto make_loader = [] { return DataLoader(at::arange(3), {.pre_sharded = true}); };
  on_first(2, {.project_dir = folder}, [&](Accelerator& job) {
    for ([[maybe_unused]] const auto& batch : job.prepare(make_loader())) job.save_state();
  });
  const auto loader = accelerator->prepare(make_loader());
  EXPECT_TRUE(refuses([&] { accelerator->load_state(folder / "checkpoints/checkpoint_0"); },
                      {"in 2 part(s), but this is in 4"}));
  EXPECT_TRUE(accelerator->resume());
  EXPECT_TRUE(loader.begin() == loader.end());
  EXPECT_EQ(loader.epoch(), 1);
}

TEST_F(Reshard, NoRankEverHoldsTheWholeModel) {
  REQUIRE_PLAIN_MALLOC();
  constexpr int64_t width = 1024;
  constexpr int layers = 32;
  constexpr double whole = 4.0 * width * width * layers;
  for (const bool in_background : {false, true}) {
    restart_with(sharded(FULL_SHARD, {.async_save = in_background}));
    torch::nn::Sequential net;
    {
      const auto empty = init_empty_weights();
      for (int layer = 0; layer < layers; ++layer) net->push_back(torch::nn::Linear(width, width));
    }
    const auto model = accelerator->prepare(net);
    std::ofstream("/proc/self/clear_refs") << "5";  // Resets the peak.
    const double before = status_bytes("VmHWM:");
    accelerator->load_state(accelerator->save_state());
    accelerator->save_model(model, folder / "export");
    load_checkpoint_in_model(model, folder / "export");
    EXPECT_LT(status_bytes("VmHWM:") - before, (in_background ? 0.5 : 0.25) * whole);
    EXPECT_GT(file_size(folder / "export" / SAFE_WEIGHTS_NAME), whole);
  }
}

}  // namespace
}  // namespace accel::tests
