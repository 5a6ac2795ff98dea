#include "support/training.hpp"

namespace accel::tests {
namespace {

constexpr double infinity = std::numeric_limits<double>::infinity();

// The scaler also works without autocast, where float64 shows any mistake.
class Scaler : public RankTest {
 protected:
  void use(GradScalerOptions scaler, Options options = {}) {
    scaler.enabled = true;
    options.scaler = scaler;
    restart(std::move(options));
  }

  // Its gradient is 1, or on the last rank `factor`.
  [[nodiscard]] at::Tensor loss_with(const at::Tensor& weight, double factor) const {
    return weight.sum() * (rank == ranks - 1 ? factor : 1);
  }

  /// The scale after each step of a run in which 'x' overflows.
  std::vector<double> scales_for(std::string_view steps) {
    torch::optim::SGD sgd({first}, 1.0);
    const auto optimizer = accelerator->prepare(sgd);
    std::vector<double> scales;
    for (const char step : steps) {
      accelerator->backward(loss_with(first, step == 'x' ? infinity : 1));
      optimizer.step();
      optimizer.zero_grad();
      scales.push_back(accelerator->scaler().get_scale());
    }
    return scales;
  }

  at::Tensor first = torch::zeros({5}, at::dtype(at::kDouble).requires_grad(true));
  at::Tensor second = torch::zeros({5}, at::dtype(at::kDouble).requires_grad(true));
};

TEST_F(Scaler, IsOnOnlyForFp16) {
  for (const auto precision : {PrecisionType::NO, PrecisionType::BF16, PrecisionType::FP16}) {
    errors_of([&] { restart({.mixed_precision = precision}); });
    EXPECT_EQ(accelerator->scaler().is_enabled(), precision == PrecisionType::FP16);
    EXPECT_EQ(accelerator->scaler().get_scale(), precision == PrecisionType::FP16 ? 65536 : 1);
  }
}

TEST_F(Scaler, RescuesGradientsThatFp16WouldLose) {
  for (const bool enabled : {false, true}) {
    errors_of(
        [&] { restart({.mixed_precision = PrecisionType::FP16, .scaler = {.enabled = enabled}}); });
    const auto model = accelerator->prepare(torch::nn::Linear(1, 1));
    accelerator->backward(model(on_device(at::ones({1, 1}))).sum() * 0x1p-30);
    EXPECT_EQ(model->weight.grad().item<double>(), enabled ? 0x1p-30 : 0);
  }
}

TEST_F(Scaler, BacksOffFromAScaleThatAnFp16LossCannotHold) {
  errors_of([&] { restart({.mixed_precision = PrecisionType::FP16}); });
  torch::nn::Linear net(1, 1);
  torch::optim::SGD sgd(net->parameters(), 0.1);
  const auto [model, optimizer] = accelerator->prepare(net, sgd);
  for (const bool skipped : {true, false}) {
    accelerator->backward(model->forward(on_device(at::ones({1, 1}))).sum());
    optimizer.step();
    optimizer.zero_grad();
    EXPECT_EQ(accelerator->optimizer_step_was_skipped(), skipped);
  }
}

TEST_F(Scaler, ChangesNoResultWhileTheScaleMoves) {
  use({.growth_interval = 2}, {.gradient_accumulation_steps = 3});
  // Clipping comes between unscaling and the step, and must not lead to a second unscaling.
  EXPECT_TRUE(trains_like_one_process(
      {.oracle_before_step = [](const auto& all) { torch::nn::utils::clip_grad_norm_(all, 0.1); },
       .before_step = [&](const auto& all) { accelerator->clip_grad_norm_(all, 0.1); }}));
  EXPECT_EQ(accelerator->scaler().get_scale(), 65536 * 32);
}

TEST_F(Scaler, WorksWithWeightsAndLeftOverGradients) {
  use({.growth_interval = 1}, {.gradient_accumulation_steps = 2});
  torch::optim::SGD sgd({first}, 0.0);
  const auto optimizer = accelerator->prepare(sgd);
  for (int update = 1; update <= 2; ++update) {
    for (const double weight : {1e6, 3e6}) {
      const auto scope = accelerator->accumulate();
      accelerator->backward(first.sum() * weight / 1e6, weight);
      if (!accelerator->sync_gradients()) {
        EXPECT_NEAR(accelerator->clip_grad_norm_({first}, 1, infinity).item<double>(), 0.5, 1e-12);
      }
      optimizer.step();
    }
    EXPECT_TRUE(close(first.grad(), at::full({5}, 2.5 * update)));
  }
}

TEST_F(Scaler, SkipsOnAllRanksAndHoldsTheSchedulerBack) {
  use({});
  torch::optim::AdamW adamw({first}, 1.0);
  LambdaLR halving(adamw, [](int64_t step) { return std::exp2(-step); });
  const auto [optimizer, scheduler] = accelerator->prepare(adamw, halving);
  for (const double factor : {infinity, std::nan(""), 1.0}) {
    accelerator->backward(loss_with(first, factor));
    accelerator->clip_grad_value_({first}, 1);  // This hides the infinity.
    optimizer.step();
    scheduler.step();
    optimizer.zero_grad(/*set_to_none=*/false);
    const bool skipped = factor != 1;
    EXPECT_EQ(accelerator->optimizer_step_was_skipped(), skipped);
    EXPECT_EQ(adamw.state().empty(), skipped);
    EXPECT_EQ(first.eq(0).all().item<bool>(), skipped);
    EXPECT_EQ(adamw.param_groups()[0].options().get_lr(), skipped ? 1 : 0.5);
  }
  EXPECT_EQ(accelerator->scaler().get_scale(), 16384);
}

TEST_F(Scaler, LetsASchedulerStepPerEpochAfterASkippedLastStep) {
  use({});
  torch::optim::SGD sgd({first}, 1.0);
  LambdaLR halving(sgd, [](int64_t step) { return std::exp2(-step); });
  const auto [optimizer, scheduler] = accelerator->prepare(sgd, halving);
  for (const double factor : {1.0, infinity}) {
    accelerator->backward(loss_with(first, factor));
    optimizer.step();
    optimizer.zero_grad();
  }
  scheduler.step();
  EXPECT_EQ(sgd.param_groups()[0].options().get_lr(), 0.5);
}

TEST_F(Scaler, JudgesEachOptimizerAloneAndMovesOnce) {
  use({.growth_interval = 1});
  torch::optim::SGD one({first}, 1.0);
  torch::optim::SGD two({second}, 1.0);
  const auto halve = [](int64_t step) { return std::exp2(-step); };
  LambdaLR for_one(one, halve);
  LambdaLR for_two(two, halve);
  const auto [clean, broken, clean_rate, broken_rate] =
      accelerator->prepare(one, two, for_one, for_two);
  accelerator->backward(loss_with(first, 1) + loss_with(second, infinity));
  clean.step();
  broken.step();
  clean_rate.step();
  broken_rate.step();
  EXPECT_FALSE(clean.step_was_skipped());
  EXPECT_TRUE(broken.step_was_skipped());
  EXPECT_TRUE(match({first, second}, {-at::ones({5}), at::zeros({5})}));
  EXPECT_EQ(one.param_groups()[0].options().get_lr(), 0.5);
  EXPECT_EQ(two.param_groups()[0].options().get_lr(), 1);
  EXPECT_EQ(accelerator->scaler().get_scale(), 32768);
}

TEST_F(Scaler, HasPaddlesKnobs) {
  use({.init_scale = 64, .growth_interval = 2, .backoff_factor = 0.25, .backoff_interval = 2});
  EXPECT_EQ(scales_for("x.xxx.."), (std::vector<double>{64, 64, 64, 16, 16, 16, 32}));
  use({.init_scale = 64, .growth_interval = 1, .dynamic = false});
  EXPECT_EQ(scales_for(".x"), (std::vector<double>{64, 64}));
  EXPECT_TRUE(close(first, at::full({5}, -4)));
}

TEST_F(Scaler, StopsTheJobWhenBackingOffNoLongerHelps) {
  use({.init_scale = 16, .min_scale = 6});
  EXPECT_EQ(scales_for("xx"), (std::vector<double>{8, 6}));
  EXPECT_TRUE(refuses([&] { scales_for("x"); }, {"not finite even at a loss scale of 6"}));
  use({});
  EXPECT_TRUE(refuses([&] { scales_for(std::string(41, 'x')); }, {"can fall no further"}));
  use({.dynamic = false});
  EXPECT_TRUE(refuses([&] { scales_for(std::string(100, 'x')); }, {"can fall no further"}));
}

TEST_F(Scaler, ReadsOneFlagPerStepHoweverManyWeightsThereAre) {
  if (device().is_privateuseone()) GTEST_SKIP() << "the simulated GPU reads its own tensors";
  use({});
  Weights weights(40);
  for (auto& weight : weights) weight = torch::zeros({3}, at::requires_grad());
  torch::optim::SGD sgd(weights, 1.0);
  const auto optimizer = accelerator->prepare(sgd);
  static int reads = 0;
  const auto callback = at::addThreadLocalCallback(at::RecordFunctionCallback(
      [](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
        reads += std::string_view(call.name()) == "aten::_local_scalar_dense" ? 1 : 0;
        return nullptr;
      }));
  for (const double factor : {1.0, infinity}) {
    reads = 0;
    accelerator->backward(loss_with(at::stack(weights), factor));
    optimizer.step();
    optimizer.zero_grad();
    EXPECT_GE(reads, 1);
    EXPECT_LE(reads, 3);
  }
  at::removeCallback(callback);
}

TEST_F(Scaler, RefusesAnOptimizerThatEvaluatesInMidUpdate) {
  use({});
  torch::optim::LBFGS lbfgs({first});
  const auto optimizer = accelerator->prepare(lbfgs);
  EXPECT_TRUE(refuses([&] { optimizer.step([&] { return first.sum(); }); }, {"loss scaling"}));
}

}  // namespace
}  // namespace accel::tests
