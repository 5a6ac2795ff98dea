#include "support/divided.hpp"

namespace accel::tests {
namespace {

using AllAxes = DividedTest;

TEST_F(AllAxes, PipelineTensorAndShardAxesTogetherMatchOneProcess) {
  ACCEL_REQUIRE_RANKS(8);
  Options options{.sharding_strategy = ShardingStrategy::FULL_SHARD,
                  .min_num_params = 100,
                  .tp_size = 2,
                  .pp_size = 2};
  EXPECT_TRUE(trains_like_one_process(options));
  EXPECT_EQ(accelerator->state().mesh.size(Axis::Shard), 2);
  EXPECT_TRUE(exchanges_checkpoints(options));
  options.sequence_parallel = true;
  options.vpp_size = 2;
  EXPECT_TRUE(trains_like_one_process(options));
}

TEST_F(AllAxes, AModelThatWasNeverAllocatedStartsAndTrainsAsAnUndividedOne) {
  ACCEL_REQUIRE_RANKS(8);
  const auto train = [&](const Options& options) {
    restart(options);
    const DividedJob job(make_sgd, [] {
      const auto empty = init_empty_weights();
      auto net = make_parallel_transformer();
      net->push_back(ColumnParallelLinear(12, 8192));
      net->push_back(RowParallelLinear(8192, 12));
      net->to(at::kDouble);
      return net;
    }());
    job.update(0);
    return accelerator->get_state_dict(job.model).values();
  };
  // The tied head must give whole logits to the layers behind it.
  const Weights divided = train({.sharding_strategy = ShardingStrategy::FULL_SHARD,
                                 .tp_size = 2,
                                 .vocab_parallel_embedding = false,
                                 .pp_size = 2});
  EXPECT_TRUE(match(divided, train({}), 1e-10));
}

TEST_F(AllAxes, AStageThatFailsEndsTheOthersWait) {
  ACCEL_REQUIRE_RANKS(8);
  restart({.timeout = std::chrono::seconds(40), .tp_size = 2, .pp_size = 4});
  DividedJob job;
  const auto spoil = [&](const at::Tensor& logits, const at::Tensor& /*target*/) { return logits; };
  const bool is_last = accelerator->state().mesh.coordinate(Axis::Pipeline) == 3;
  const auto step = [&] {
    const auto leaves_on_error = std::move(accelerator);
    leaves_on_error->pipeline_step(job.model, tokens_at(0), spoil);
  };
  EXPECT_TRUE(refuses(step, {is_last ? "a loss with one element" : "exception"}));
}

}  // namespace
}  // namespace accel::tests
