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

}  // namespace
}  // namespace accel::tests
