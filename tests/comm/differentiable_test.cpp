// Gradients through gather and reduce, against one process that has all ranks' tensors.
#include "support/checks.hpp"

namespace accel::tests {
namespace {

class Differentiable : public RankTest {
 protected:
  using Own = std::function<at::Tensor(const at::Tensor&)>;

  /// Each rank has its own loss of the result, and the losses add up. `plain` gets a row per rank.
  AssertionResult has_gradients_of(const Own& collective, const Own& plain) {
    torch::manual_seed(0);
    auto values = at::randn({ranks, 3}, at::kDouble);
    values.select(1, 0).fill_(1);  // A tie.
    const auto loss_of = [](const at::Tensor& result, int owner) {
      return (result * (owner + 1)).sin().sum();
    };
    const auto derivatives = [](const at::Tensor& loss, const at::Tensor& input) {
      const auto first = torch::autograd::grad({loss}, {input}, {}, true, /*create_graph=*/true)[0];
      return at::stack({first, torch::autograd::grad({first.square().sum()}, {input})[0]}, -1);
    };
    const auto all = values.clone().requires_grad_();
    auto total = at::zeros({}, at::kDouble);
    for (int owner = 0; owner < ranks; ++owner) total = total + loss_of(plain(all), owner);
    const auto own = values[rank].clone().requires_grad_();
    return close(derivatives(loss_of(collective(own), rank), own), derivatives(total, all)[rank],
                 1e-10);
  }

  Own reducing(Reduction reduction) {
    return [this, reduction](const at::Tensor& own) { return accelerator->reduce(own, reduction); };
  }
};

TEST_F(Differentiable, CollectivesHaveFirstAndSecondDerivatives) {
  using enum Reduction;
  EXPECT_TRUE(has_gradients_of(
      [&](const at::Tensor& own) {
        return accelerator->gather(accelerator->pad_across_processes(own)).cumsum(0);
      },
      [](const at::Tensor& all) { return all.flatten().cumsum(0); }));
  EXPECT_TRUE(has_gradients_of(reducing(Sum), [](const at::Tensor& all) { return all.sum(0); }));
  EXPECT_TRUE(has_gradients_of(reducing(Mean), [](const at::Tensor& all) { return all.mean(0); }));
  EXPECT_TRUE(has_gradients_of(reducing(Max), [](const at::Tensor& all) { return all.amax(0); }));
  EXPECT_TRUE(has_gradients_of(reducing(Min), [](const at::Tensor& all) { return all.amin(0); }));
}

TEST_F(Differentiable, GatherCountsTheRanksOfOneModelOnce) {
  restart({.tp_size = ranks});
  const auto own = at::ones({2}).requires_grad_();
  EXPECT_EQ(accelerator->gather(own.detach()).numel(), 2 * ranks);
  accelerator->gather(own).square().sum().backward();
  EXPECT_TRUE(close(own.grad(), at::full({2}, 2.0)));
}

TEST_F(Differentiable, ResultThatOnlySomeLossesUseIsNamed) {
  ACCEL_REQUIRE_RANKS(2);
  const auto all = accelerator->gather(at::ones({2}).requires_grad_());
  EXPECT_TRUE(refuses([&] { rank == 0 ? all.sum().backward() : accelerator->wait_for_everyone(); },
                      {"the backward of gather()", "detached"}));
}

}  // namespace
}  // namespace accel::tests
