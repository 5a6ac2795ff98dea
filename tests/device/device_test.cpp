// What is special to GPUs. The other suites take the device as a parameter.
#include <c10/core/StreamGuard.h>
#include <gtest/gtest-spi.h>

#include "api/runtime.hpp"
#include "optim/optimizer_state.hpp"
#include "support/gpu/simulated_gpu.hpp"
#include "support/gpu/timeline.hpp"
#include "support/trainer.hpp"
#include "torch_internals/streams.hpp"

namespace accel::tests {
namespace {

using enum ShardingStrategy;

class Gpu : public CheckpointTest {
 protected:
  void SetUp() override {
    if (device().is_cpu()) GTEST_SKIP() << "needs a GPU";
  }

  [[nodiscard]] bool shares_gpu() const {
    return accelerator->state().backend.starts_with("host memory");
  }
};

TEST_F(Gpu, IsChosenByTheLocalRankUnlessTheProgramAsksForCpus) {
  EXPECT_EQ(accelerator->distributed_type(),
            ranks > 1 ? DistributedType::MULTI_GPU : DistributedType::NO);
  const bool has_one_gpu = std::getenv("ACCEL_GPU_IDS") != nullptr;
  EXPECT_EQ(shares_gpu(), ranks > 1 && has_one_gpu && std::getenv("NCCL_HOSTID") == nullptr);
  EXPECT_EQ(device().index(), has_one_gpu ? 0 : accelerator->local_process_index());
  EXPECT_EQ(at::empty({1}, at::device(device().type())).device(), device());
  EXPECT_EQ(contains(errors_of([&] { restart({}); }), {"share a GPU"}), shares_gpu() && rank == 0);
  restart({.cpu = true});
  EXPECT_TRUE(device().is_cpu());
}

TEST_F(Gpu, GetsAModelWithItsTiesGradientsAndOptimizerState) {
  using torch::nn::Linear;
  torch::nn::Sequential net(Linear(3, 3), Linear(3, 3), torch::nn::BatchNorm1d(3));
  const Weights weights = net->parameters();
  weights[2].set_data(weights[0].t());
  net->forward(at::randn({4, 3})).sin().sum().backward();
  const auto before = weights[0].detach().clone();
  torch::optim::Adagrad adagrad(weights);
  const auto [model, optimizer] = accelerator->prepare(net, adagrad);

  for (const at::Tensor& weight : weights) {
    EXPECT_EQ(weight.device(), device());
    EXPECT_EQ(weight.grad().device(), device());
  }
  EXPECT_EQ(net->buffers()[0].device(), device());
  weights[0].data().mul_(2);
  EXPECT_TRUE(close(weights[2], before.t() * 2));
  optimizer.step();
  EXPECT_FALSE(close(weights[0], before * 2));
}

TEST_F(Gpu, GetsBatchesFromEveryKindOfLoader) {
  const auto rows = at::arange(60).view({30, 2});
  for (const DataLoaderOptions& options : std::vector<DataLoaderOptions>{
           {.batch_size = 4},
           {.batch_size = 4, .num_workers = 2},
           {.batch_size = 4, .dispatch_batches = true, .num_workers = 1}}) {
    for (const at::Tensor& data : {rows, rows.to(device())}) {
      Weights seen;
      for (const auto& batch : accelerator->prepare(DataLoader(data, options))) {
        EXPECT_EQ(batch.device(), device());
        seen.push_back(accelerator->gather_for_metrics(batch + 1));
      }
      EXPECT_TRUE(close(at::cat(seen), rows + 1));
    }
  }
}

TEST_F(Gpu, RefusesACollectiveThatSomeRanksCallOnTheHost) {
  ACCEL_REQUIRE_RANKS(2);
  const auto own = at::ones({2}, at::device(rank == 0 ? c10::Device(at::kCPU) : device()));
  EXPECT_TRUE(
      refuses([&] { return accelerator->gather(own); }, {"does not match", "float32[2] on"}));
  EXPECT_TRUE(accelerator->reduce(own.cpu()).is_cpu());
}

TEST_F(Gpu, StartsBucketsDuringBackward) {
  ACCEL_REQUIRE_RANKS(2);
  restart({.bucket_cap_mb = 1e-4});
  ASSERT_TRUE(trains_like_one_process({.optimizers = {make_sgd}}));
  EXPECT_EQ(detail::live_runtime()->parallel->data.reducer().overlapped_buckets() > 0,
            !shares_gpu());
}

TEST_F(Gpu, KeepsOffloadedStateInHostMemoryAlsoOnOneRank) {
  for (const Options& options : {sharded(FULL_SHARD, {.offload_params = true}),
                                 sharded(SHARD_OPTIMIZER, {.offload_optimizer = true})}) {
    restart_with(options);
    Trainer trainer;
    trainer.train(2);
    const at::Tensor weight = trainer.net->mix->weight;
    EXPECT_EQ(weight.device(), device());
    auto& state = *trainer.plain_optimizer->state().at(weight.unsafeGetTensorImpl());
    EXPECT_TRUE(detail::tensors_in(state).at(0)->is_cpu());
  }
  EXPECT_TRUE(refuses([&] { restart({.offload_params = true}); }, {"needs a sharding_strategy"}));
  restart_with();
}

TEST_F(Gpu, ExchangesCheckpointsWithCpuRanks) {
  Named expected;
  for (const bool cpu : {false, true, false}) {
    restart_with(sharded(cpu ? NO_SHARD : FULL_SHARD, {.cpu = cpu}));
    Trainer trainer;
    if (accelerator->resume()) {
      EXPECT_TRUE(identical(trainer.state(), expected));
    }
    trainer.train(trainer.updates + 2);
    accelerator->save_state();
    expected = trainer.state();
  }
}

TEST_F(Gpu, ShowsLibTorchsWarningInAModelOnce) {
  const auto model = accelerator->prepare(torch::nn::Functional([](const at::Tensor& x) {
    TORCH_WARN("the weights are scattered");
    return x;
  }));
  const auto call = [&] { model(at::ones({1})); };
  EXPECT_TRUE(contains(errors_of(call), {"the weights are scattered"}));
  EXPECT_EQ(errors_of(call), "");
}

// Without this, the other tests would pass whatever the streams did.
TEST_F(Gpu, IsSimulatedSoThatAMissingEventOrRecordFails) {
  if (device().type() != simulated_type) GTEST_SKIP() << "needs the simulation";
  const c10::Stream side = detail::make_side_stream(device());
  const auto read_on_side = [&](const at::Tensor& tensor) {
    const c10::StreamGuard on_side(side);
    reach(tensor, /*writes=*/false, "the test");
  };
  auto tensor = at::ones({2}, at::device(device()));
  EXPECT_NONFATAL_FAILURE(read_on_side(tensor), "races with");
  EXPECT_NONFATAL_FAILURE(tensor.reset(), "may reuse memory");

  tensor = at::ones({2}, at::device(device()));
  detail::mark(detail::current_stream(device())).block(side);
  read_on_side(tensor);
  detail::record_use(tensor, side);
  EXPECT_THROW(tensor + at::ones({2}), c10::Error);
}

TEST_F(Gpu, GathersAndReducesShardsOnASideStream) {
  ACCEL_REQUIRE_RANKS(2);
  if (device().type() != simulated_type) GTEST_SKIP() << "needs the simulation";
  const auto side_uses = [&](bool overlap) {
    restart(sharded(FULL_SHARD, {.overlap_communication = overlap}));
    const int64_t before = Timeline::instance().side_uses();
    EXPECT_TRUE(trains_like_one_process({.optimizers = {make_sgd}}));
    return Timeline::instance().side_uses() - before;
  };
  EXPECT_GT(side_uses(true), side_uses(false));
}

}  // namespace
}  // namespace accel::tests
