#include <numbers>

#include "optim/fused_step.hpp"
#include "support/training.hpp"

namespace accel::tests {
namespace {

using namespace torch::optim;

template <typename Schedule, typename... Settings>
std::vector<double> rates_of(Settings... settings) {
  SGD sgd({at::zeros({1})}, 2.0);
  Schedule schedule(sgd, settings...);
  std::vector<double> rates;
  for (int step = 0; step < 8; ++step, schedule.step()) {
    rates.push_back(sgd.param_groups()[0].options().get_lr());
  }
  return rates;
}

template <typename Schedule, typename... Settings>
AssertionResult follows(const std::vector<double>& expected, Settings... settings) {
  return close(at::tensor(rates_of<Schedule>(settings...)), at::tensor(expected));
}

TEST(Schedules, GiveEachUpdateItsRateFromTheFirstOn) {
  const DecayOptions decay{.total_steps = 6, .warmup_steps = 2};
  constexpr double root = std::numbers::sqrt2 / 2;
  EXPECT_TRUE(follows<WarmupLR>({0, 0.5, 1, 1.5, 2, 2, 2, 2}, 4));
  EXPECT_TRUE(follows<LinearDecayLR>({0, 1, 2, 1.5, 1, 0.5, 0, 0}, decay));
  EXPECT_TRUE(follows<CosineDecayLR>({0, 1, 2, 1 + root, 1, 1 - root, 0, 0}, decay));
  EXPECT_TRUE(follows<PolynomialDecayLR>({0, 1, 2, 1.125, 0.5, 0.125, 0, 0}, decay, 2.0));
  EXPECT_TRUE(follows<LinearDecayLR>({2, 1.5, 1, 1, 1, 1, 1, 1},
                                     DecayOptions{.total_steps = 2, .final_factor = 0.5}));
  EXPECT_TRUE(follows<LambdaLR>({2, 4, 6, 8, 10, 12, 14, 16},
                                [](int64_t step) { return static_cast<double>(step + 1); }));
}

TEST(Schedules, ScaleTheOptimizersOwnRateWhateverAnEarlierOneMadeOfIt) {
  std::optional<SGD> sgd(std::in_place, Weights{at::zeros({1})}, 2.0);
  const auto rate = [&] { return sgd->param_groups()[0].options().get_lr(); };
  {
    WarmupLR warmup(*sgd, 4);
    LinearDecayLR decay(*sgd, {.total_steps = 4});
    decay.step();
    EXPECT_EQ(rate(), 1.5);
    warmup.step();
    EXPECT_EQ(rate(), 0.5);
  }
  WarmupLR(*sgd, 2).step();
  EXPECT_EQ(rate(), 1);
  sgd.emplace(Weights{at::zeros({1})}, 1.0);  // At the same address, and with the same rate.
  WarmupLR(*sgd, 2).step();
  EXPECT_EQ(rate(), 0.5);
  sgd->param_groups()[0].options().set_lr(8);
  WarmupLR(*sgd, 2).step();
  EXPECT_EQ(rate(), 4);
}

TEST(Schedules, RefuseImpossibleSettings) {
  EXPECT_TRUE(refuses([] { rates_of<CosineDecayLR>(DecayOptions{}); }, {"total_steps is 0"}));
  EXPECT_TRUE(refuses([] { rates_of<WarmupLR>(-1); }, {"warmup_steps is -1"}));
  EXPECT_TRUE(refuses([] { rates_of<LambdaLR>([](int64_t) { return -1.0; }); }, {"gave -1"}));
}

TEST(FusedStep, TakesExactlyTheThreeOptimizersThatItKnows) {
  struct Custom : Adam {
    using Adam::Adam;
  };
  const Weights weights{at::zeros({1})};
  EXPECT_TRUE(detail::has_fused_kernel(SGD(weights, 1)));
  EXPECT_TRUE(detail::has_fused_kernel(Adam(weights)));
  EXPECT_TRUE(detail::has_fused_kernel(AdamW(weights)));
  EXPECT_FALSE(detail::has_fused_kernel(Custom(weights)));
  EXPECT_FALSE(detail::has_fused_kernel(RMSprop(weights)));
}

TEST(FusedStep, IsRightForAGradientInAnotherMemoryOrderAndTellsAutograd) {
  const auto weight = at::randn({5, 7}, at::kDouble).requires_grad_();
  const auto twin = weight.detach().clone().requires_grad_();
  weight.mutable_grad() = twin.mutable_grad() = at::randn({7, 5}, at::kDouble).t();
  const auto stale_graph = weight.square().sum();
  AdamW fused({weight});
  detail::apply_whole_updates(fused, detail::begin_fused_step(fused).at(0));
  AdamW({twin}).step();
  EXPECT_TRUE(close(weight, twin));
  EXPECT_THROW(stale_graph.backward(), c10::Error);
}

}  // namespace
}  // namespace accel::tests
