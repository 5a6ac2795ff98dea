// What accel asks of NCCL and of the allocator, as four simulated GPUs see it.
#include <c10/util/ScopeExit.h>

#include "api/runtime.hpp"
#include "scale/blocks.hpp"
#include "support/gpu/host_memory.hpp"
#include "support/gpu/late_backend.hpp"
#include "support/gpu/simulated_gpu.hpp"
#include "support/training.hpp"

namespace accel::tests {
namespace {

using enum ShardingStrategy;

class ManyGpus : public RankTest {
 protected:
  void SetUp() override {
    if (device().type() != simulated_type || ranks != 4) GTEST_SKIP() << "needs 4 simulated GPUs";
    on_launch = [this](const LaunchedCall& launch) { launches.push_back(launch); };
  }
  void TearDown() override {
    on_launch = nullptr;
    refuses_allocation = nullptr;
  }

  /// Leaves the launches of the fifth step. Calls `at_end` as that one's backward ends.
  void train_llama(int64_t layers, const std::function<void()>& at_end = [] {}) {
    const auto net = make_llama({.vocabulary = 512, .width = 256, .hidden = 256, .layers = layers});
    torch::optim::SGD sgd(net->parameters(), 0.1);
    const auto [model, optimizer] = accelerator->prepare(net, sgd);
    for (int step = 0; step < 5; ++step) {
      const auto inputs = at::ones({2, 512}, at::device(device())).requires_grad_();
      if (step == 4) inputs.register_hook([&](const at::Tensor&) { at_end(); });
      launches.clear();
      copied_before = copied_bytes();
      accelerator->backward(model(inputs).sum());
      optimizer.step();
      optimizer.zero_grad();
    }
  }

  [[nodiscard]] int64_t launched(std::string_view operation) const {
    return std::ranges::count(launches, operation, &LaunchedCall::operation);
  }

  std::vector<LaunchedCall> launches;
  CopiedBytes copied_before;
};

TEST_F(ManyGpus, ConnectEachGroupAsItIsMade) {
  const auto half = detail::live_runtime()->job.world->split(rank / 2);
  ASSERT_EQ(launches.size(), 1);
  EXPECT_EQ(launches[0].group, half->membership().job_ranks);
  detail::live_runtime()->job.world->split_for_host(0);
  EXPECT_EQ(launches.size(), 1);
  EXPECT_STREQ(std::getenv("NCCL_LAUNCH_ORDER_IMPLICIT"), "1");
}

TEST_F(ManyGpus, AverageBucketsByASumThatFp16Survives) {
  train_llama(2);
  EXPECT_GT(launched("all_reduce SUM"), 0);
  EXPECT_EQ(launched("all_reduce AVG"), 0);
  const auto large = at::full({4}, 60000, at::dtype(at::kHalf).device(device()));
  EXPECT_TRUE(close(accelerator->reduce(large, Reduction::Mean), large, 0));
}

TEST_F(ManyGpus, TakeThreeCollectivesPerBlockOnTwoStreams) {
  restart({.bucket_cap_mb = 0.1,
           .mixed_precision = PrecisionType::BF16,
           .sharding_strategy = FULL_SHARD});
  train_llama(3);
  const auto shallow = std::ssize(launches);
  train_llama(6);
  EXPECT_EQ(std::ssize(launches) - shallow, 3 * 3);
  std::map<std::string, std::set<int64_t>> streams;
  for (const LaunchedCall& launch : launches) streams[launch.operation].insert(launch.stream);
  ASSERT_EQ(streams.size(), 2);
  EXPECT_NE(streams.at("all_gather"), streams.at("reduce_scatter AVG"));
}

TEST_F(ManyGpus, AverageOverReplicasDuringBackwardAndLaunchInOneOrder) {
  restart({.bucket_cap_mb = 0.5, .sharding_strategy = HYBRID_SHARD, .dp_shard_size = 2});
  int64_t during_backward = 0;
  train_llama(10, [&] { during_backward = launched("all_reduce SUM"); });
  EXPECT_GE(2 * during_backward, launched("all_reduce SUM"));
  EXPECT_GE(during_backward, 4);
  std::string order;
  for (const LaunchedCall& launch : launches)
    order += fmt::format("{} {}\n", launch.backend, launch.operation);
  EXPECT_EQ(accelerator->gather_object(order), std::vector(ranks, order));
}

TEST_F(ManyGpus, CopyOffloadedWeightsAndGradientsWithoutBlocking) {
  for (const auto strategy : {FULL_SHARD, HYBRID_SHARD, SHARD_GRAD_OP}) {
    restart({.mixed_precision = PrecisionType::BF16,
             .sharding_strategy = strategy,
             .dp_shard_size = strategy == HYBRID_SHARD ? 2 : 4,
             .offload_params = true});
    train_llama(2);
    const int64_t direct = copied_bytes().direct - copied_before.direct;
    EXPECT_GT(direct, 2 * 7 * 256 * 256 * 2) << "a quarter of the weights and of their gradients";
    // Norms are too small to pin. Stage 2 keeps whole weights, which the program may have changed.
    if (strategy != SHARD_GRAD_OP)
      EXPECT_LT(copied_bytes().others - copied_before.others, direct / 100);
  }
}

// Each attempt loses another of the allocations that one rank makes in its first and its fifth
// step.
TEST_F(ManyGpus, StayInStepWhereverOneRunsOutOfMemory) {
  for (const auto strategy : {NO_SHARD, FULL_SHARD, HYBRID_SHARD_ZERO2}) {
    restart(sharded(strategy, {.bucket_cap_mb = 1e-4}));
    const auto oracle = make_mlp();
    for (int other = 0; other < ranks; ++other)
      (loss_of(oracle, batch_at({0, 0, other})) / ranks).backward();
    for (const int failing_step : {0, 4}) {
      int64_t attempts = 0;
      const auto attempt = [&](int64_t /*size*/) {
        const auto net = make_mlp();
        const auto model = accelerator->prepare(net);
        const Batch batch = batch_at({0, 0, rank});
        const int64_t fatal = attempts++;
        const auto mend = c10::make_scope_exit([] { refuses_allocation = nullptr; });
        for (int step = 0; step <= failing_step; ++step) {
          net.ptr()->zero_grad();
          if (step == failing_step && rank == 1) {
            refuses_allocation = [left = fatal](size_t) mutable { return left-- == 0; };
          }
          accelerator->backward(loss_of(net, batch));
        }
        refuses_allocation = nullptr;
        accelerator->wait_for_everyone();
        EXPECT_TRUE(match(gradients_of(net->parameters()), gradients_of(oracle->parameters())));
      };
      accelerator->find_executable_batch_size(attempt, int64_t{1} << 40);
      EXPECT_GT(attempts, 10);
    }
  }
}

}  // namespace
}  // namespace accel::tests
