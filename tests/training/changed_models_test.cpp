// Models and optimizers that change after prepare(), and handles that outlive their time.
#include <unistd.h>

#include "support/training.hpp"

namespace accel::tests {
namespace {

struct HeadedNet : torch::nn::Module {
  HeadedNet() { to(at::kDouble); }
  at::Tensor forward(const at::Tensor& input) { return head(body(input).tanh()); }
  void renew_head(uint64_t seed) {
    torch::manual_seed(seed);
    head = replace_module("head", torch::nn::Linear(5, 3));
    head->to(at::kDouble);
  }

  torch::nn::Linear body = register_module("body", torch::nn::Linear(6, 5));
  torch::nn::Linear head = register_module("head", torch::nn::Linear(5, 3));
};
using Headed = std::shared_ptr<HeadedNet>;

Headed make_headed(uint64_t seed = 0) {
  torch::manual_seed(seed);
  return std::make_shared<HeadedNet>();
}

class ChangedModels : public RankTest, public ::testing::WithParamInterface<ShardingStrategy> {
 protected:
  ChangedModels() {
    restart(sharded(GetParam()));
    folder = accelerator->broadcast_object(
        (std::filesystem::temp_directory_path() / fmt::format("accel-changed-{}", getpid()))
            .string());
  }
  void TearDown() override {
    accelerator->wait_for_everyone();
    if (rank == 0) std::filesystem::remove_all(folder);
  }

  void step_oracle(torch::optim::Optimizer& optimizer, int64_t update) const {
    optimizer.zero_grad();
    for (int other = 0; other < ranks; ++other) {
      const Batch batch = batch_at({update, 0, other});
      (at::mse_loss(oracle->forward(batch.data), batch.target) / ranks).backward();
    }
    optimizer.step();
  }

  void step(const auto& forward, const PreparedOptimizer& optimizer, int64_t update) {
    const Batch batch = batch_at({update, 0, rank});
    optimizer.zero_grad();
    accelerator->backward(at::mse_loss(forward(batch.data), batch.target));
    optimizer.step();
  }

  AssertionResult saves_the_oracle() {
    accelerator->save_state(folder);
    const Headed saved = make_headed(99);
    load_checkpoint_in_model(*saved, folder);
    return match(saved->parameters(), oracle->parameters());
  }

  std::string folder;
  Headed oracle = make_headed();
  Headed net = make_headed();
};

TEST_P(ChangedModels, AreTrainedSavedAndLoadedAsTheyNowAre) {
  const auto model = accelerator->prepare(net);
  const auto expected = make_adamw(oracle->body->parameters());
  const auto adamw = make_adamw(net->body->parameters());
  const auto optimizer = accelerator->prepare(*adamw);
  for (int64_t update = 0; update < 4; ++update) {
    // The head comes in through prepare(), through model(x), through backward() or not at all.
    if (update < 3) {
      oracle->renew_head(update);
      net->renew_head(update < 2 ? update + rank : update);
      expected->add_param_group(oracle->head->parameters());
      adamw->add_param_group(net->head->parameters());
    }
    if (update == 0) static_cast<void>(accelerator->prepare(net));
    step_oracle(*expected, update);
    step([&](const at::Tensor& x) { return update == 1 ? model(x) : net->forward(x); }, optimizer,
         update);
    EXPECT_TRUE(saves_the_oracle()) << update;
  }
  step(model, optimizer, 4);
  accelerator->load_state(folder);
  step(model, optimizer, 5);
  step_oracle(*expected, 5);
  EXPECT_TRUE(match(accelerator->get_state_dict(model).values(), oracle->parameters()));
}

TEST_P(ChangedModels, AreSavedWithAHeadThatWasNeverTrained) {
  const auto model = accelerator->prepare(net);
  oracle->renew_head(7);
  net->renew_head(7 + rank);
  EXPECT_TRUE(saves_the_oracle());
}

TEST_P(ChangedModels, AreRefusedIfRanksHaveUsedDifferentNewWeights) {
  ACCEL_REQUIRE_RANKS(2);
  const auto model = accelerator->prepare(net);
  net->renew_head(rank);
  EXPECT_TRUE(refuses([&] { accelerator->backward(net->forward(batch_at({}).data).sum()); },
                      {"head.weight was added after prepare()", "prepare() again"}));
}

TEST_P(ChangedModels, OfASweepAreEachSavedAsThemselves) {
  std::unique_ptr<torch::optim::Optimizer> sgd;
  std::optional<PreparedOptimizer> optimizer;
  for (int64_t trial = 0; trial < 4; ++trial) {
    oracle = make_headed(trial);
    const Headed own = make_headed(trial);
    const auto model = accelerator->prepare(own);
    auto next = make_sgd(own->parameters());
    optimizer = accelerator->prepare(*next);
    sgd = std::move(next);
    step(model, *optimizer, trial);
    step_oracle(*make_sgd(oracle->parameters()), trial);
    EXPECT_TRUE(saves_the_oracle()) << trial;
  }
}

TEST_P(ChangedModels, ClipANewGroupByItsAveragedGradient) {
  const auto sgd = make_sgd(net->parameters());
  const auto [model, optimizer] = accelerator->prepare(net, *sgd);
  const auto gain = at::ones({2}, at::kDouble).requires_grad_();
  sgd->add_param_group(Weights{gain});
  accelerator->backward(gain.sum() * ((2 * rank) + 1));
  EXPECT_NEAR(accelerator->clip_grad_norm_({gain}, 1).item<double>(), ranks * std::sqrt(2), 1e-12);
}

TEST_P(ChangedModels, AreNotTouchedByTheHandleOfAnEarlierAccelerator) {
  restart({.mixed_precision = PrecisionType::BF16, .amp_level = AmpLevel::O2});
  const auto plain = make_float_mlp();
  const auto shared = make_float_mlp();
  std::optional old = accelerator->prepare(shared);
  restart(sharded(GetParam()));
  const auto expected = make_sgd(plain->parameters());
  const auto sgd = make_sgd(shared->parameters());
  const auto [model, optimizer] = accelerator->prepare(shared, *sgd);
  for (int64_t update = 0; update < 3; ++update) {
    if (update == 1) old.reset();
    accelerator->backward(loss_of(shared, float_batch_at({update, 0, rank})));
    optimizer.step();
    optimizer.zero_grad(/*set_to_none=*/false);
    expected->zero_grad();
    for (int other = 0; other < ranks; ++other)
      (loss_of(plain, float_batch_at({update, 0, other})) / ranks).backward();
    expected->step();
  }
  EXPECT_TRUE(match(accelerator->get_state_dict(model).values(), plain->parameters(), 1e-6));
}

INSTANTIATE_TEST_SUITE_P(, ChangedModels,
                         ::testing::Values(ShardingStrategy::NO_SHARD,
                                           ShardingStrategy::SHARD_GRAD_OP,
                                           ShardingStrategy::FULL_SHARD));

}  // namespace
}  // namespace accel::tests
