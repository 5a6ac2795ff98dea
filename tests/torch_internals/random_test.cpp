#include <thread>

#include "support/checks.hpp"
#include "torch_internals/generators.hpp"
#include "torch_internals/random_operators.hpp"

namespace accel::tests {
namespace {

using namespace detail;

TEST(Generators, AScopedSeedLeavesTheGlobalStreamAsItWas) {
  torch::manual_seed(11);
  const auto expected = at::rand({4});
  torch::manual_seed(11);
  {
    const ScopedGlobalSeed scope(3);
    EXPECT_TRUE(at::rand({4}).equal(at::rand({4}, make_generator(3))));
  }
  EXPECT_EQ(CpuGeneratorState::current().engine.seed_, 11U);
  EXPECT_TRUE(at::rand({4}).equal(expected));
}

TEST(Generators, AreRestoredWithTheNormalNumberThatTheyHoldBack) {
  torch::manual_seed(5);
  at::randn({1}, at::kDouble);  // Normal numbers come in pairs.
  const auto plain = CpuGeneratorState::current();
  const GeneratorState as_tensor(default_generator(at::kCPU));
  EXPECT_TRUE(plain.next_double_normal.has_value());
  const auto expected = at::randn({3}, at::kDouble);
  plain.install();
  EXPECT_TRUE(at::randn({3}, at::kDouble).equal(expected));
  as_tensor.restore();
  EXPECT_TRUE(at::randn({3}, at::kDouble).equal(expected));
}

// The count of a rank's own streams is kept there.
TEST(Generators, KeepButIgnoreTheUpperHalfOfTheSeedWhichLeadsTheirState) {
  constexpr int64_t seed = (int64_t{9} << 32) + 5;
  seed_generator(at::kCPU, seed);
  const at::Tensor state = GeneratorState(default_generator(at::kCPU)).state();
  EXPECT_EQ(state.slice(0, 0, 8).view(at::kLong).item<int64_t>(), seed);
  EXPECT_TRUE(at::rand({4}).equal(at::rand({4}, make_generator(5))));
}

at::Tensor draw_in_many_ways() {
  return at::cat({at::rand({3}), at::randn({3}), at::randperm(5), at::randint(100, {3}),
                  at::dropout(at::ones({8}), 0.5, true), at::ones({9}).multinomial(3)});
}

TEST(ThreadGenerator, StandsInForTheGlobalGeneratorOnItsThreadOnly) {
  watch_random_operators();
  torch::manual_seed(3);
  const auto expected = draw_in_many_ways();
  torch::manual_seed(4);
  at::Tensor elsewhere;
  {
    const ThreadGenerator own([generator = make_generator(3)] { return generator; });
    const ThreadGenerator without_effect(nullptr);
    EXPECT_TRUE(at::rand({2}, make_generator(8)).equal(at::rand({2}, make_generator(8))));
    EXPECT_TRUE(draw_in_many_ways().equal(expected));
    std::thread([&] { elsewhere = at::rand({2}); }).join();
  }
  EXPECT_TRUE(at::cat({elsewhere, at::rand({2})}).equal(at::rand({4}, make_generator(4))));
}

TEST(FillObserver, GetsOnlyTheUniformAndNormalFillsThatNameNoGenerator) {
  watch_random_operators();
  observe_random_fills([](const at::Tensor& target, c10::function_ref<void()> fill) {
    fill();
    target.add_(100);
  });
  const auto is_observed = [](const at::Tensor& values) { return values.item<float>() > 50; };
  EXPECT_TRUE(is_observed(at::empty({1}).uniform_()));
  EXPECT_TRUE(is_observed(at::empty({1}).normal_()));
  EXPECT_FALSE(is_observed(at::empty({1}).uniform_(0, 1, make_generator(1))));
  EXPECT_FALSE(is_observed(at::empty({1}).bernoulli_(0.5)));
  observe_random_fills(nullptr);
}

}  // namespace
}  // namespace accel::tests
