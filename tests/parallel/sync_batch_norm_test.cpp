#include "support/training.hpp"

namespace accel::tests {
namespace {

using namespace torch::nn;

template <typename Norm>
Sequential make_net() {
  torch::manual_seed(0);
  Sequential net(Unflatten(1, std::vector<int64_t>{1, 2, 3}), Conv2d(1, 4, 2), Norm(4), Tanh(),
                 Conv2d(4, 3, 1), Norm(BatchNormOptions(3).affine(false).momentum(std::nullopt)),
                 Flatten(), Linear(6, 3));
  net->to(device(), at::kDouble);
  return net;
}

class SyncNorm : public RankTest {
 protected:
  // Trains on batches of `rows(place)` rows, whose losses count `weight(place)` times each.
  AssertionResult matches_whole_batch(const Sequential& net,
                                      const std::function<int64_t(Place)>& rows,
                                      const std::function<double(Place)>& weight) {
    auto oracle = make_net<BatchNorm2d>();
    const auto oracle_optimizer = make_sgd(oracle->parameters());
    const auto plain = make_sgd(net->parameters());
    const auto [model, optimizer] = accelerator->prepare(net, *plain);
    const int64_t window = accelerator->gradient_accumulation_steps();
    for (int64_t update = 0; update < 3; ++update) {
      double total = 0;
      for (int64_t micro_batch = 0; micro_batch < window; ++micro_batch) {
        Weights inputs;
        Weights targets;
        Weights counts;
        for (int other = 0; other < ranks; ++other) {
          const Place place{update, micro_batch, other};
          inputs.push_back(batch_at(place, rows(place)).data);
          targets.push_back(batch_at(place, rows(place)).target);
          counts.push_back(at::full({rows(place)}, weight(place), inputs.back().options()));
        }
        const auto errors = (oracle->forward(at::cat(inputs)) - at::cat(targets)).square().mean(1);
        (errors * at::cat(counts)).sum().backward();
        total += at::cat(counts).sum().template item<double>();

        const auto scope = accelerator->accumulate();
        const auto own = counts[rank].sum();
        const auto own_errors = (model(inputs[rank]) - targets[rank]).square().mean(1);
        accelerator->backward((own_errors * counts[rank]).sum() / own, own.template item<double>());
        optimizer.step();
        optimizer.zero_grad();
      }
      for (const auto& parameter : oracle->parameters()) parameter.grad().div_(total);
      oracle_optimizer->step();
      oracle_optimizer->zero_grad();
    }
    auto buffers = match(net->buffers(), oracle->buffers());
    return buffers ? match(net->parameters(), oracle->parameters()) : buffers;
  }
};

int64_t uneven_rows(Place place) { return 2 + place.rank + place.micro_batch; }
double alike(Place /*place*/) { return 1; }

TEST_F(SyncNorm, EqualsBatchNormOnTheWholeBatch) {
  restart({.broadcast_buffers = false});
  EXPECT_TRUE(matches_whole_batch(make_net<SyncBatchNorm>(), uneven_rows, alike));
}

TEST_F(SyncNorm, ComesToAnUnmodifiedModelByOption) {
  restart(
      {.gradient_accumulation_steps = 3, .overlap_communication = true, .sync_batch_norm = true});
  EXPECT_TRUE(matches_whole_batch(make_net<BatchNorm2d>(), uneven_rows, alike));
  restart({});
  EXPECT_EQ(matches_whole_batch(make_net<BatchNorm2d>(), uneven_rows, alike), ranks == 1);
}

TEST_F(SyncNorm, CountsARankWhoseBatchIsEmptyOrWhoseLossIsNot) {
  ACCEL_REQUIRE_RANKS(2);
  restart({.gradient_accumulation_steps = 2});
  const auto some_empty = [](Place place) { return place.rank == place.micro_batch ? 0 : 3; };
  EXPECT_TRUE(matches_whole_batch(make_net<SyncBatchNorm>(), some_empty, alike));
  const auto some_unused = [](Place place) { return place.rank == place.micro_batch ? 0 : 1; };
  EXPECT_TRUE(matches_whole_batch(make_net<SyncBatchNorm>(), uneven_rows, some_unused));
}

TEST_F(SyncNorm, IsExactFarFromZeroAndKeepsALowPrecision) {
  const auto whole = (at::randn({ranks * 4L, 2}) + 1000).to(at::kDouble);
  const auto expected =
      at::batch_norm(whole, {}, {}, {}, {}, true, 0, 1e-5, false).chunk(ranks)[rank];
  SyncBatchNorm norm(2);
  EXPECT_TRUE(close(norm(whole.chunk(ranks)[rank].to(at::kFloat)), expected, 1e-3));
  EXPECT_EQ(norm(at::randn({4, 2}, at::kBFloat16)).scalar_type(), at::kBFloat16);
}

TEST_F(SyncNorm, EvaluatesOnOneRankAloneButDoesNotTrainThere) {
  ACCEL_REQUIRE_RANKS(2);
  SyncBatchNorm norm(2);
  norm->eval();
  if (rank == 0) {
    EXPECT_TRUE(close(norm(at::ones({1, 2})), at::ones({1, 2}), 1e-4));
  }
  norm->train();
  const auto diverge = [&] {
    if (rank == 0) norm(at::ones({3, 2}));
    accelerator->wait_for_everyone();
  };
  EXPECT_TRUE(refuses(diverge, {"rank 0: SyncBatchNorm's forward"}));
  EXPECT_TRUE(refuses([&] { norm(at::ones({3, 5})); }, {"2 channels", "float32[3, 5]"}));
  EXPECT_TRUE(refuses([&] { norm(at::ones({rank == 0 ? 1 : 0, 2})); }, {"more than one value"}));
}

}  // namespace
}  // namespace accel::tests
