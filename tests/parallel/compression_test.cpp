#include "support/training.hpp"

namespace accel::tests {
namespace {

using Hook = DDPCommunicationHookType;

class Compression : public RankTest {
 protected:
  void SetUp() override { ACCEL_REQUIRE_RANKS(2); }

  /// What `weight.grad()` becomes when this rank's own gradient is `gradient`.
  at::Tensor reduced(const at::Tensor& gradient) {
    if (!optimizer) optimizer = accelerator->prepare(sgd);
    optimizer->zero_grad();
    accelerator->backward((weight * gradient).sum());
    auto result = weight.grad().clone();
    optimizer->step();
    return result;
  }

  void use(Options options) {
    optimizer.reset();
    restart(std::move(options));
    set_seed(1, {.device_specific = true});
  }

  at::Tensor mean_of(const at::Tensor& own) { return accelerator->reduce(own, Reduction::Mean); }

  at::Tensor weight =
      torch::zeros({30, 40}, at::dtype(at::kDouble).device(device()).requires_grad(true));
  torch::optim::SGD sgd{{weight}, 0.0};
  std::optional<PreparedOptimizer> optimizer;
};

TEST_F(Compression, RoundsTo16BitsOnEveryTransport) {
  for (const auto transport : {Transport::Auto, Transport::Mpi}) {
    for (const auto& [hook, dtype] :
         {std::pair(Hook::FP16, at::kHalf), std::pair(Hook::BF16, at::kBFloat16)}) {
      use({.transport = transport, .comm_hook = hook});
      const auto own = at::rand_like(weight);
      const auto result = reduced(own);
      EXPECT_TRUE(match({result}, {mean_of(own)}, dtype == at::kHalf ? 1e-3 : 8e-3));
      EXPECT_TRUE(close(result, result.to(dtype), 0));
    }
  }
}

TEST_F(Compression, PowerSgdStartsExactAndThenSendsLowRankFactors) {
  use({.comm_hook = Hook::POWER_SGD, .power_sgd_rank = 3, .power_sgd_start = 2});
  for (const int64_t expected_rank : {30, 30, 3, 3}) {
    const auto result = reduced(at::randn_like(weight));
    EXPECT_EQ(at::linalg_matrix_rank(result.cpu()).item<int64_t>(), expected_rank);
    EXPECT_TRUE(same_on_all_ranks(result));
  }
}

TEST_F(Compression, PowerSgdIsExactOnLowRankGradients) {
  use({.comm_hook = Hook::POWER_SGD, .power_sgd_rank = 4, .power_sgd_start = 0});
  EXPECT_TRUE(match({reduced(at::zeros_like(weight))}, {at::zeros_like(weight)}));
  const auto own = on_device(at::randn({30, 1}, at::kDouble) * at::randn({1, 40}, at::kDouble));
  EXPECT_TRUE(match({reduced(own)}, {mean_of(own)}, 1e-9));
}

TEST_F(Compression, PowerSgdSendsWhatItMissedLaterEvenAcrossAnOverflow) {
  for (const bool overlap : {false, true}) {
    use({.overlap_communication = overlap,
         .scaler = {.enabled = true, .growth_interval = 3},
         .comm_hook = Hook::POWER_SGD,
         .power_sgd_start = 0});
    const auto own = at::randn_like(weight);
    auto total = reduced(own);
    EXPECT_FALSE(close(total, mean_of(own), 0.1));
    reduced(own / (rank == 0 ? 0 : 1));
    EXPECT_TRUE(accelerator->optimizer_step_was_skipped());
    for (int step = 0; step < 12; ++step) total += reduced(at::zeros_like(weight));
    EXPECT_TRUE(match({total}, {mean_of(own)}, 1e-5));
  }
}

TEST_F(Compression, PowerSgdLeavesSmallTensorsExact) {
  use({.comm_hook = Hook::POWER_SGD, .power_sgd_rank = 8, .power_sgd_start = 0});
  EXPECT_TRUE(trains_like_one_process({}));
}

TEST_F(Compression, CallsTheProgramsOwnHookForEachBucket) {
  for (const bool overlap : {false, true}) {
    use({.bucket_cap_mb = 1e-4, .overlap_communication = overlap});
    std::set<int64_t> buckets;
    accelerator->register_comm_hook([&](const GradBucket& bucket) {
      buckets.insert(bucket.index());
      for (size_t index = 0; index < bucket.gradients().size(); ++index) {
        const at::Tensor gradient = bucket.gradients()[index];
        EXPECT_EQ(gradient.sizes(), bucket.parameters()[index].sizes());
        gradient.copy_(bucket.all_gather(gradient).mean(0));
      }
    });
    EXPECT_TRUE(trains_like_one_process({.optimizers = {make_sgd}}));
    EXPECT_EQ(buckets.size(), 6);

    const auto own = at::full_like(weight, rank);
    accelerator->register_comm_hook(
        [](const GradBucket& bucket) { bucket.all_reduce(bucket.buffer(), Reduction::Max); });
    EXPECT_TRUE(close(reduced(own), at::full_like(weight, ranks - 1)));
    accelerator->register_comm_hook([](const GradBucket&) { throw Error("from the hook"); });
    EXPECT_TRUE(refuses([&] { reduced(own); }, {"from the hook"}));
    accelerator->register_comm_hook(nullptr);
    EXPECT_TRUE(close(reduced(own), mean_of(own)));
  }
}

}  // namespace
}  // namespace accel::tests
