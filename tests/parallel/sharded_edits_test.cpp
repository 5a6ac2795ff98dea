// What a loop may do to weights, gradients and optimizers in one process, it may do under sharding.
#include "support/own_optimizers.hpp"

namespace accel::tests {
namespace {

using Model = PreparedModel<torch::nn::Sequential>;
using enum ShardingStrategy;
namespace utils = torch::nn::utils;

class ShardedEdits : public RankTest, public ::testing::WithParamInterface<ShardingStrategy> {
 protected:
  void SetUp() override {
    ACCEL_REQUIRE_RANKS(2);
    restart(sharded(GetParam()));
    model = std::make_unique<Model>(accelerator->prepare(net));
    optimizer = std::make_unique<PreparedOptimizer>(accelerator->prepare(*plain));
  }

  void backward(int64_t update) {
    accelerator->backward(loss_of(net, batch_at({update, 0, rank})));
    for (int other = 0; other < ranks; ++other)
      (loss_of(oracle, batch_at({update, 0, other})) / ranks).backward();
  }
  void step() {
    optimizer->step();
    oracle_optimizer->step();
  }
  void zero_grad() {
    optimizer->zero_grad();
    oracle_optimizer->zero_grad();
  }
  void train(int64_t update) {
    backward(update);
    step();
    zero_grad();
  }
  AssertionResult matches_oracle() {
    return match(accelerator->get_state_dict(*model).values(), oracle->parameters());
  }

  torch::nn::Sequential net = make_mlp();
  torch::nn::Sequential oracle = make_mlp();
  std::unique_ptr<torch::optim::Optimizer> plain = make_adamw(net->parameters());
  std::unique_ptr<torch::optim::Optimizer> oracle_optimizer = make_adamw(oracle->parameters());
  std::unique_ptr<Model> model;
  std::unique_ptr<PreparedOptimizer> optimizer;
};

TEST_P(ShardedEdits, GradientsCanBeClippedMaskedAndReplacedWithOrWithoutAccumulation) {
  const auto edit = [](const Weights& weights) {
    utils::clip_grad_norm_(weights, 0.3);
    utils::clip_grad_value_(weights, 0.02);
    weights[0].grad().narrow(0, 0, 20).zero_();
    weights[2].grad().add_(weights[2].detach(), 0.01);
    weights[4].mutable_grad() = weights[4].grad() - weights[4].grad().mean();
  };
  Recipe recipe{.oracle_before_step = edit, .before_step = edit};
  EXPECT_TRUE(trains_like_one_process(recipe));

  restart(sharded(GetParam(), {.gradient_accumulation_steps = 3}));
  // This leaves only zeros in the shards of all ranks but the first, which is no clearing.
  recipe.oracle_before_step = recipe.before_step = [](const Weights& weights) {
    utils::clip_grad_norm_(weights, 0.3);
    for (const at::Tensor& weight : weights) weight.grad().view(-1).slice(0, 1).zero_();
  };
  EXPECT_TRUE(trains_like_one_process(recipe));
}

TEST_P(ShardedEdits, OneRankCanReadGradientsBeforeAndAfterTheStep) {
  const auto read = [&](int reader) {
    if (rank != reader) return;
    for (const size_t index : {0, 5})
      EXPECT_TRUE(
          close(net->parameters()[index].grad().clone(), oracle->parameters()[index].grad()));
  };
  for (int64_t update = 0; update < 3; ++update) {
    backward(update);
    read(0);
    accelerator->clip_grad_value_(net->parameters(), 0.05);
    utils::clip_grad_value_(oracle->parameters(), 0.05);
    step();
    read(1);
    zero_grad();
  }
  EXPECT_TRUE(matches_oracle());
}

TEST_P(ShardedEdits, AGradientThatWouldBeStaleOrMixedIsRefused) {
  backward(0);
  const at::Tensor weight = net->parameters()[0];
  EXPECT_TRUE(
      refuses([&] { weight.grad().add_(rank); }, {"a write to the sharded gradient of 0.weight"}));
  EXPECT_TRUE(close(weight.grad().clone(), oracle->parameters()[0].grad()));

  const at::Tensor kept = weight.grad().detach();
  zero_grad();
  backward(1);
  EXPECT_THROW(kept.sum(), c10::Error);

  if (accelerator->state().mesh.size(Axis::Replicate) > 1) return;
  const auto read_late = [&] {
    if (rank == 0) weight.grad().sum();
    optimizer->zero_grad(/*set_to_none=*/false);
    accelerator->wait_for_everyone();
  };
  EXPECT_TRUE(refuses(read_late, {"gradient of 0.weight", "gone ahead"}));
}

TEST_P(ShardedEdits, SetDataTakesEffectAndKeepsSharingMemory) {
  train(0);
  Weights vectors;
  for (const auto& mlp : {net, oracle}) {
    vectors.push_back(0.5 * utils::parameters_to_vector(mlp->parameters()).detach());
    utils::vector_to_parameters(vectors.back(), mlp->parameters());
  }
  train(1);
  EXPECT_TRUE(close(vectors[0], vectors[1])) << "the update reaches the vector";
  for (const at::Tensor& vector : vectors) vector.mul_(1.1);
  train(2);
  for (const auto& mlp : {net, oracle}) {
    const at::Tensor weight = mlp->parameters()[2];
    weight.set_data(weight.detach().t().contiguous().t());
  }
  train(3);
  train(4);
  EXPECT_TRUE(matches_oracle());
}

TEST_P(ShardedEdits, WeightsCanBeSwappedOutAndBackAcrossASave) {
  const detail::TemporaryFolder own;
  const std::filesystem::path folder = accelerator->broadcast_object(own.path().string());
  train(0);
  const at::Tensor weight = net->parameters()[0];
  const at::Tensor backup = weight.data();
  weight.set_data(at::ones_like(backup));
  accelerator->save_state(folder / "swapped");
  weight.set_data(backup);
  train(1);
  EXPECT_TRUE(matches_oracle());

  weight.set_data(at::zeros({6, 37}, backup.options()).t());
  accelerator->load_state(folder / "swapped");
  EXPECT_TRUE(close(weight.detach(), at::ones_like(oracle->parameters()[0]), 0));
  accelerator->wait_for_everyone();
}

TEST_P(ShardedEdits, SetDataThatDiffersBetweenRanksIsFound) {
  for (const int64_t update : count_to(4)) train(update);
  net->parameters()[1].set_data(at::full_like(oracle->parameters()[1], rank));
  backward(4);
  EXPECT_TRUE(refuses([&] { optimizer->step(); }, {"0.bias differs"}));
}

TEST_P(ShardedEdits, OptimizersThatNeedWholeTensorsOrMakeStateEarlyWork) {
  const std::string warnings = errors_of([&] {
    EXPECT_TRUE(trains_like_one_process(
        {.optimizers = {make_own<Orthogonalising>, make_own<EarlyElementWise>,
                        make_own<SecretElementWise>}}));
  });
  EXPECT_EQ(static_cast<bool>(contains(warnings, {"Orthogonalising gets whole weights"})),
            rank == 0);
}

TEST_P(ShardedEdits, LbfgsEvaluatesItsClosureOnShardedWeights) {
  const auto options = torch::optim::LBFGSOptions(0.5).max_iter(3).line_search_fn("strong_wolfe");
  torch::optim::LBFGS lbfgs(net->parameters(), options);
  torch::optim::LBFGS oracle_lbfgs(oracle->parameters(), options);
  const auto prepared = accelerator->prepare(lbfgs);
  const Batch all = batch_at({}, int64_t{4} * ranks);
  const Batch own(all.data.chunk(ranks)[rank], all.target.chunk(ranks)[rank]);
  for (int update = 0; update < 2; ++update) {
    errors_of([&] {
      prepared.step([&] {
        prepared.zero_grad();
        auto loss = loss_of(net, own);
        accelerator->backward(loss);
        return loss;
      });
    });
    oracle_lbfgs.step([&] {
      oracle_lbfgs.zero_grad();
      auto loss = loss_of(oracle, all);
      loss.backward();
      return loss;
    });
  }
  EXPECT_TRUE(match(accelerator->get_state_dict(*model).values(), oracle->parameters(), 1e-9));
}

INSTANTIATE_TEST_SUITE_P(, ShardedEdits,
                         ::testing::Values(SHARD_OPTIMIZER, SHARD_GRAD_OP, FULL_SHARD,
                                           HYBRID_SHARD));

}  // namespace
}  // namespace accel::tests
