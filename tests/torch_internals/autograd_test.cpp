#include <torch/csrc/autograd/engine.h>

#include <thread>

#include "support/checks.hpp"
#include "torch_internals/autograd.hpp"
#include "torch_internals/gradient_hook.hpp"
#include "torch_internals/loss_graph.hpp"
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

SavedTensorScope unpack_as(double value) {
  return SavedTensorScope([value](const at::Tensor& saved) -> SavedTensorScope::Unpack {
    EXPECT_FALSE(saved.requires_grad());
    return [value, sizes = saved.sizes().vec()] { return at::full(sizes, value, at::kFloat); };
  });
}

// The gradient of exp is its saved result, which for 0 is 1.
at::Tensor gradient_of_exp(const at::Tensor& result, const at::Tensor& leaf) {
  return torch::autograd::grad({result}, {leaf})[0];
}

TEST(EngineWithHooks, GivesSavedTensorsToTheNewestScopeOfTheirThread) {
  const auto leaf = at::zeros({1}).requires_grad_();
  std::vector<at::Tensor> results;
  {
    const auto outer = unpack_as(2);
    {
      const auto inner = unpack_as(3);
      results.push_back(leaf.exp());
    }
    results.push_back(leaf.exp());
    std::thread([&] { results.push_back(leaf.exp()); }).join();
  }
  results.push_back(leaf.exp());
  for (at::Tensor& result : results) result = gradient_of_exp(result, leaf);
  EXPECT_EQ(numbers_of(at::cat(results)), (Numbers{3, 2, 1, 1}));
}

TEST(EngineWithHooks, ReplacesLibTorchsEngineAndLeavesItsChecksOutsideAScope) {
  using torch::autograd::Engine;
  {
    const auto scope = unpack_as(0);
    EXPECT_FALSE(c10::AutogradState::get_tls_state().get_multithreading_enabled());
  }
  EXPECT_TRUE(c10::AutogradState::get_tls_state().get_multithreading_enabled());
  EXPECT_NE(&Engine::get_default_engine(), &Engine::get_base_engine());
  const auto result = at::zeros({1}).requires_grad_().exp();
  result.detach().add_(1);
  EXPECT_THROW(result.backward(), c10::Error);
}

TEST(EngineWithHooks, IsNotInstalledOverAnotherLibrarysEngine) {
  using torch::autograd::Engine;
  struct ForeignEngine final : Engine {};
  static Engine* const before = &Engine::get_default_engine();
  static Engine* const foreign = new ForeignEngine;
  torch::autograd::set_default_engine_stub([]() -> Engine& { return *foreign; });
  EXPECT_TRUE(refuses([] { unpack_as(0); }, {"replaced autograd's engine"}));
  torch::autograd::set_default_engine_stub([]() -> Engine& { return *before; });
}

TEST(GraphWalks, FindNodesAndLeaves) {
  const auto used = at::ones({2}).requires_grad_();
  const auto unused = at::ones({2}).requires_grad_();
  const auto loss = (used.sin() * unused.detach()).sum();
  EXPECT_TRUE(has_node(loss, "Sin"));
  EXPECT_FALSE(has_node(loss, "Cos"));
  EXPECT_FALSE(has_node(loss.detach(), "Sin"));
  EXPECT_TRUE(reaches_any(loss, {identity(used)}));
  EXPECT_FALSE(reaches_any(loss, {identity(unused)}));
}

TEST(GraphWalks, TellWhetherAllRowsComeThroughANode) {
  const auto weight = at::ones({2, 2}).requires_grad_();
  const auto marked = weight.mm(weight).sin();
  const auto lookup = at::embedding(weight, at::zeros({2}, at::kLong));
  EXPECT_TRUE(has_rows_only_from(marked.mm(weight).sum(), "Sin"));
  EXPECT_FALSE(has_rows_only_from((marked + weight.mm(weight)).sum(), "Sin"));
  EXPECT_FALSE(has_rows_only_from((marked + lookup).sum(), "Sin"));
  EXPECT_FALSE(has_rows_only_from(weight.sum(), "Sin"));
}

TEST(GraphWalks, RunBackwardWithZerosFromNamedNodesOnly) {
  const auto before = at::ones({2}).requires_grad_();
  const auto after = at::ones({2}).requires_grad_();
  backward_from_nodes((before.sin() * after).sum(), "Sin", /*retain_graph=*/false);
  EXPECT_TRUE(close(before.grad(), at::zeros({2})));
  EXPECT_FALSE(after.grad().defined());
}

TEST(GraphWalks, FindTheWeightsOfProductsBehindViewsAndCasts) {
  const auto dtypes_of = [](const std::function<at::Tensor(const at::Tensor&)>& use) {
    const auto weight = at::ones({2, 2}).requires_grad_();
    std::vector<at::ScalarType> dtypes;
    for_each_product_of_leaf(use(weight).sum(), [&](const at::Tensor& leaf, at::ScalarType dtype) {
      if (leaf.is_same(weight)) dtypes.push_back(dtype);
    });
    return dtypes;
  };
  using Tensor = const at::Tensor&;
  const auto input = at::ones({2, 2});
  const std::vector once{at::kFloat};
  EXPECT_EQ(dtypes_of([&](Tensor w) { return at::linear(input, w, input[0]); }), once);
  EXPECT_EQ(dtypes_of([&](Tensor w) { return input.unsqueeze(0).bmm(w.unsqueeze(0)); }), once);
  EXPECT_EQ(dtypes_of([&](Tensor w) { return at::conv1d(input, w.view({1, 2, 2})); }), once);
  EXPECT_EQ(dtypes_of([&](Tensor w) { return input.to(at::kDouble).mm(w.to(at::kDouble)); }),
            std::vector{at::kDouble});
  EXPECT_TRUE(dtypes_of([&](Tensor w) { return input.mm(w.sin()) + w.mm(w.t()); }).empty());
}

TEST(LossGraph, GivesTheNumberOfTargetsThatCrossEntropyAveraged) {
  const auto logits = at::zeros({4, 2}).requires_grad_();
  const auto targets = at::tensor({0, 1, 1, -100}, at::kLong);
  const auto count = [](const at::Tensor& loss) {
    const auto found = count_targets(loss).value_or(TargetCount{.count = -1});
    return std::pair(found.count, found.is_partial);
  };
  constexpr auto mean = at::Reduction::Mean;
  EXPECT_EQ(count(at::cross_entropy_loss(logits, targets.clamp_min(0))), std::pair(4.0, false));
  EXPECT_EQ(count(at::cross_entropy_loss(logits, targets)), std::pair(3.0, true));
  EXPECT_EQ(count(at::cross_entropy_loss(logits, targets, {}, mean, -100, 0.1)),
            std::pair(3.0, true));
  EXPECT_EQ(count(at::cross_entropy_loss(logits, targets, at::tensor({1.0F, 2.0F}))),
            std::pair(5.0, true));
  EXPECT_EQ(count(at::cross_entropy_loss(logits.view({1, 2, 2, 2}), targets.view({1, 2, 2}))),
            std::pair(3.0, true));
  EXPECT_EQ(count(at::cross_entropy_loss(logits, targets, {}, at::Reduction::Sum)).first, -1);
}

}  // namespace
}  // namespace accel::tests
