#include "support/training.hpp"

namespace accel::tests {
namespace {

class Accumulation : public RankTest {
 protected:
  void SetUp() override { start(4); }
  void start(int64_t window, bool sync_with_dataloader = true) {
    restart({.gradient_accumulation_steps = window, .sync_with_dataloader = sync_with_dataloader});
    optimizer = std::make_unique<PreparedOptimizer>(accelerator->prepare(*sgd));
  }

  at::Tensor own_loss(int64_t micro_batch, int64_t rows = 4) {
    return loss_of(net, batch_at({0, micro_batch, rank}, rows));
  }

  /// One update of the oracle, on all ranks' rows of these micro-batches as one batch.
  void oracle_update(const Numbers& micro_batches, const std::function<int64_t(Place)>& rows = {}) {
    Weights data;
    Weights targets;
    for (const int64_t micro_batch : micro_batches) {
      for (int other = 0; other < ranks; ++other) {
        const Place place{0, micro_batch, other};
        const Batch batch = batch_at(place, rows ? rows(place) : 4);
        data.push_back(batch.data);
        targets.push_back(batch.target);
      }
    }
    oracle_sgd->zero_grad();
    loss_of(oracle, {at::cat(data), at::cat(targets)}).backward();
    oracle_sgd->step();
  }

  AssertionResult follows_oracle() { return match(net->parameters(), oracle->parameters()); }

  void train_weighted(const std::function<int64_t(Place)>& rows) {
    for (int64_t micro_batch = 0; micro_batch < 4; ++micro_batch) {
      const auto scope = accelerator->accumulate();
      const int64_t count = rows({0, micro_batch, rank});
      accelerator->backward(own_loss(micro_batch, count), static_cast<double>(count));
      optimizer->step();
      optimizer->zero_grad();
    }
    oracle_update({0, 1, 2, 3}, rows);
  }

  /// One epoch of six micro-batches. Returns which of them closed a window.
  std::string train_epoch(const std::function<void()>& inside = [] {}) {
    std::string closed;
    for (const auto& batch : accelerator->prepare(DataLoader(at::arange(6 * ranks), {}))) {
      inside();
      const auto scope = accelerator->accumulate();
      accelerator->backward(own_loss(batch.item<int64_t>() / ranks));
      optimizer->step();
      optimizer->zero_grad();
      closed += accelerator->sync_gradients() ? 'y' : 'n';
    }
    return closed;
  }

  torch::nn::Sequential oracle = make_mlp();
  torch::nn::Sequential net = make_mlp();
  std::unique_ptr<torch::optim::Optimizer> oracle_sgd = make_sgd(oracle->parameters());
  std::unique_ptr<torch::optim::Optimizer> sgd = make_sgd(net->parameters());
  std::unique_ptr<PreparedOptimizer> optimizer;
};

TEST_F(Accumulation, WeighsMicroBatchesOf32And16And8And2TokensLikeOneBatch) {
  train_weighted([](Place place) { return Numbers{32, 16, 8, 2}[place.micro_batch] + place.rank; });
  train_weighted([](Place place) { return Numbers{1, 40, 3, 90}[place.micro_batch]; });
  EXPECT_TRUE(follows_oracle());
}

TEST_F(Accumulation, IgnoresTheNanLossOfAnEmptyMicroBatch) {
  train_weighted([](Place place) { return (place.micro_batch + place.rank) % 3 == 0 ? 0 : 5; });
  EXPECT_TRUE(follows_oracle());
}

TEST_F(Accumulation, NeverMultipliesALossByALargeWeight) {
  const auto weight = at::ones({1}, at::kHalf).requires_grad_();
  torch::optim::SGD half_sgd({weight}, 1);
  const auto prepared = accelerator->prepare(half_sgd);
  for (const double tokens : {1.0, 1e6, 1e9, 3.0}) {
    const auto scope = accelerator->accumulate();
    accelerator->backward(weight.sum() * 1000, tokens);
  }
  EXPECT_NEAR(weight.grad().item<double>(), 1000, 2);
}

TEST_F(Accumulation, AveragesAnEpochsShortLastWindowOverItsRealLength) {
  EXPECT_EQ(train_epoch(), "nnnyny");
  oracle_update({0, 1, 2, 3});
  oracle_update({4, 5});
  EXPECT_TRUE(follows_oracle());
}

TEST_F(Accumulation, CarriesAWindowIntoTheNextEpochOnRequest) {
  start(4, /*sync_with_dataloader=*/false);
  EXPECT_EQ(train_epoch(), "nnnynn");
  EXPECT_EQ(train_epoch(), "nynnny");
  for (const Numbers& window : {Numbers{0, 1, 2, 3}, {4, 5, 0, 1}, {2, 3, 4, 5}}) {
    oracle_update(window);
  }
  EXPECT_TRUE(follows_oracle());
}

TEST_F(Accumulation, IsNotClosedByAnEvaluationLoopInside) {
  const auto evaluation = accelerator->prepare(DataLoader(at::arange(3), {}));
  const auto evaluate = [&] {
    for (const auto& batch : evaluation) (void)accelerator->gather_for_metrics(batch);
  };
  EXPECT_EQ(train_epoch(evaluate), "nnnyny");
}

TEST_F(Accumulation, AllowsClearingBeforeBackwardAndAddsUpSeveralCalls) {
  for (int64_t micro_batch = 0; micro_batch < 8; ++micro_batch) {
    const auto scope = accelerator->accumulate();
    optimizer->zero_grad(/*set_to_none=*/micro_batch < 4);
    const auto loss = own_loss(micro_batch);
    accelerator->backward(loss * 0.25, {.retain_graph = true});
    accelerator->backward(loss * 0.75);
    optimizer->step();
  }
  oracle_update({0, 1, 2, 3});
  oracle_update({4, 5, 6, 7});
  EXPECT_TRUE(follows_oracle());
}

TEST_F(Accumulation, ByHandUnderNoSyncKeepsGradientsLocalUntilTheLastCall) {
  start(1);
  {
    const auto scope = accelerator->no_sync();
    accelerator->backward(own_loss(0) / 2);
    EXPECT_EQ(static_cast<bool>(same_on_all_ranks(net->parameters()[0].grad())), ranks == 1);
  }
  accelerator->backward(own_loss(1) / 2);
  optimizer->step();
  oracle_update({0, 1});
  EXPECT_TRUE(follows_oracle());
}

TEST_F(Accumulation, DoesNotLetAPlainBackwardMakeRanksDrift) {
  start(1);
  for (int64_t update = 0; update < 3; ++update) {
    optimizer->zero_grad(/*set_to_none=*/false);
    own_loss(update).backward();
    optimizer->step();
    oracle_update({update});
  }
  EXPECT_TRUE(follows_oracle());
}

TEST_F(Accumulation, RefusesWhatItCannotAverage) {
  const auto scope = accelerator->accumulate();
  EXPECT_TRUE(refuses([&] { (void)accelerator->accumulate(); }, {"already open"}));
  EXPECT_TRUE(refuses([&] { accelerator->backward(at::ones({2})); }, {"float32[2]"}));
  EXPECT_TRUE(refuses([&] { accelerator->backward(own_loss(0), -1.0); }, {"the weight -1"}));
  accelerator->backward(own_loss(0), 3.0);
  EXPECT_TRUE(refuses([&] { accelerator->backward(own_loss(0)); }, {"with and without a weight"}));
}

TEST_F(Accumulation, ClipsOnceByTheNormOfTheWholeWindow) {
  optimizer.reset();
  for (const double order : {2.0, 1.0, std::numeric_limits<double>::infinity()}) {
    std::vector<double> norms;
    std::vector<double> expected;
    EXPECT_TRUE(trains_like_one_process(
        {.oracle_before_step =
             [&](const Weights& weights) {
               expected.push_back(torch::nn::utils::clip_grad_norm_(weights, 0.02, order));
             },
         .before_step =
             [&](const Weights& weights) {
               const auto norm = accelerator->clip_grad_norm_(weights, 0.02, order);
               if (accelerator->sync_gradients()) norms.push_back(norm.item<double>());
             }}));
    EXPECT_TRUE(close(at::tensor(norms), at::tensor(expected), 1e-10));
    EXPECT_GT(std::ranges::min(expected), 0.02);
  }
}

TEST_F(Accumulation, ClipsAtEachStepIfTheOptionSaysSo) {
  optimizer.reset();
  restart({.gradient_accumulation_steps = 2, .gradient_clipping = 0.02});
  EXPECT_TRUE(trains_like_one_process({.oracle_before_step = [](const Weights& weights) {
    EXPECT_GT(torch::nn::utils::clip_grad_norm_(weights, 0.02), 0.02);
  }}));
}

TEST_F(Accumulation, ClipsValuesOnlyWhenTheWindowHasClosed) {
  optimizer.reset();
  EXPECT_TRUE(trains_like_one_process(
      {.oracle_before_step = [](auto& all) { torch::nn::utils::clip_grad_value_(all, 0.003); },
       .before_step = [&](const Weights& all) { accelerator->clip_grad_value_(all, 0.003); }}));
}

}  // namespace
}  // namespace accel::tests
