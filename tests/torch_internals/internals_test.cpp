// What accel assumes about LibTorch's internals. These fail first when an upgrade changes them.
#include "support/checks.hpp"
#include "torch_internals/cpu_loops.hpp"
#include "torch_internals/generators.hpp"
#include "torch_internals/gradient_hook.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::tests {
namespace {

using namespace detail;

TEST(GradientHook, RunsOncePerBackwardAfterTheGradientIsWholeAndOnlyWhileItLives) {
  const auto leaf = at::ones({1}).requires_grad_();
  Numbers seen;
  {
    const GradientHook first(leaf, [&] { seen.push_back(leaf.grad().item<int64_t>()); });
    const GradientHook second(leaf, [&] { seen.push_back(-1); });
    (leaf * 2 + leaf * 3).backward();
    torch::autograd::grad({leaf * 7}, {leaf});
  }
  leaf.sum().backward();
  EXPECT_EQ(seen, (Numbers{5, -1}));
}

TEST(Tensors, PlacedInMemoryHaveTheirOwnStorageAndTheModelsStrides) {
  const auto memory = at::arange(100, at::kFloat);
  const auto placed = place_in(memory.slice(0, 10), at::empty({3, 2}).t());
  EXPECT_EQ(numbers_of(placed), (Numbers{10, 12, 14, 11, 13, 15}));
  EXPECT_EQ(placed.storage().nbytes(), placed.nbytes());
  EXPECT_FALSE(is_referenced_elsewhere(placed));

  const auto view = placed[1];
  EXPECT_TRUE(is_referenced_elsewhere(placed));
  move_to_own_memory(placed);
  memory.zero_();
  EXPECT_EQ(numbers_of(view), (Numbers{11, 13, 15}));
}

TEST(Tensors, AreWrittenUntrackedWithoutAutogradNoticing) {
  const auto weight = at::zeros({2}).requires_grad_();
  const int64_t before = detail::version(weight);
  untracked(weight).fill_(3);
  EXPECT_EQ(numbers_of(weight), (Numbers{3, 3}));
  EXPECT_EQ(detail::version(weight), before);
  bump_version(weight);
  EXPECT_EQ(detail::version(weight), before + 1);
}

TEST(CpuLoops, VisitEachElementOnceOnSeveralThreads) {
  const int threads = at::get_num_threads();
  at::set_num_threads(3);
  std::vector<uint8_t> visits(3'000'000);
  for_each_range({.begin = 5, .end = std::ssize(visits)}, [&](Range part) {
    for (int64_t index = part.begin; index < part.end; ++index) ++visits[index];
  });
  at::set_num_threads(threads);
  EXPECT_EQ(std::ranges::count(visits, 1), std::ssize(visits) - 5);
  EXPECT_EQ(visits[4], 0);
}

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

}  // namespace
}  // namespace accel::tests
