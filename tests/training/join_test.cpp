// Ranks with different amounts of data, against one process that takes each window's batches.
#include "support/training.hpp"

namespace accel::tests {
namespace {

class Joining : public RankTest, public ::testing::WithParamInterface<ShardingStrategy> {
 protected:
  Joining() { use({}); }
  void use(Options options) { restart(sharded(GetParam(), std::move(options))); }

  // Rank 0 ends first, and a third rank has nothing at all.
  static int64_t batches_of(int64_t owner) { return std::array{2, 7, 0, 3}.at(owner % 4); }

  void train_oracle(int64_t window, const std::function<void(int64_t)>& step) {
    const int64_t longest = batches_of(ranks > 1 ? 1 : 0);
    for (int64_t first = 0; first < longest; first += window) {
      Weights losses;
      for (int64_t index = first; index < first + window; ++index) {
        for (int64_t owner = 0; owner < ranks; ++owner) {
          if (index < batches_of(owner))
            losses.push_back(loss_of(oracle, batch_at({index, 0, owner})));
        }
      }
      at::stack(losses).mean().backward();
      step(first / window);
      oracle->zero_grad();
    }
  }

  torch::nn::Sequential net = make_mlp();
  torch::nn::Sequential oracle = make_mlp();
};

TEST_P(Joining, AveragesOverTheBatchesThatThereAre) {
  for (const int64_t window : {1, 3}) {
    use({.gradient_accumulation_steps = window, .scaler = {.enabled = true}});
    net = make_mlp();
    oracle = make_mlp();
    const auto plain = make_adamw(net->parameters());
    const auto oracle_optimizer = make_adamw(oracle->parameters());
    CosineDecayLR cosine(*plain, {.total_steps = 20});
    CosineDecayLR oracle_cosine(*oracle_optimizer, {.total_steps = 20});
    const auto model = accelerator->prepare(net);
    const auto optimizer = accelerator->prepare(*plain);
    const auto scheduler = accelerator->prepare(cosine);
    const auto loader = accelerator->prepare(
        DataLoader(at::arange(batches_of(rank)), {.even_batches = false, .pre_sharded = true}));
    for (int epoch = 0; epoch < 2; ++epoch) {
      accelerator->join_uneven_inputs([&] {
        for (const at::Tensor& index : loader) {
          const auto scope = accelerator->accumulate();
          accelerator->backward(loss_of(net, batch_at({index.item<int64_t>(), 0, rank})));
          accelerator->clip_grad_norm_(net->parameters(), 0.5);
          optimizer.step();
          scheduler.step();
          optimizer.zero_grad(/*set_to_none=*/epoch == 0);
          EXPECT_FALSE(accelerator->should_stop());
        }
      });
      train_oracle(window, [&](int64_t /*update*/) {
        torch::nn::utils::clip_grad_norm_(oracle->parameters(), 0.5);
        oracle_optimizer->step();
        oracle_cosine.step();
      });
    }
    EXPECT_TRUE(match(accelerator->get_state_dict(model).values(), oracle->parameters(), 1e-10));
  }
}

TEST_P(Joining, FollowsALoopThatSetsRatesAndClearsGradientsByHand) {
  const auto plain = make_sgd(net->parameters());
  const auto oracle_optimizer = make_sgd(oracle->parameters());
  const auto model = accelerator->prepare(net);
  const auto optimizer = accelerator->prepare(*plain);
  const auto rate = [](int64_t update) { return 0.1 / static_cast<double>(update + 1); };
  accelerator->join_uneven_inputs([&] {
    for (int64_t index = 0; index < batches_of(rank); ++index) {
      net->zero_grad();
      accelerator->backward(loss_of(net, batch_at({index, 0, rank})));
      accelerator->clip_grad_value_(net->parameters(), 0.05);
      plain->param_groups()[0].options().set_lr(rate(index));
      optimizer.step();
    }
  });
  train_oracle(1, [&](int64_t update) {
    torch::nn::utils::clip_grad_value_(oracle->parameters(), 0.05);
    oracle_optimizer->param_groups()[0].options().set_lr(rate(update));
    oracle_optimizer->step();
  });
  EXPECT_TRUE(match(accelerator->get_state_dict(model).values(), oracle->parameters()));
}

TEST_P(Joining, TakesBuffersFromARankThatStillHasData) {
  torch::nn::BatchNorm1d norm(6);
  const auto model = accelerator->prepare(norm);
  accelerator->join_uneven_inputs([&] {
    for (int64_t index = 0; index < batches_of(rank); ++index) {
      accelerator->backward(model(float_batch_at({index, 0, rank}).data).sum());
    }
  });
  EXPECT_EQ(norm->num_batches_tracked.item<int64_t>(), batches_of(ranks > 1 ? 1 : 0));
}

TEST_P(Joining, RefusesWhatAFinishedRankCannotFollow) {
  const auto plain = make_sgd(net->parameters());
  const auto model = accelerator->prepare(net);
  const auto optimizer = accelerator->prepare(*plain);
  const auto is_refused = [&](const std::function<void()>& loop, Fragments fragments) {
    return refuses([&] { accelerator->join_uneven_inputs(loop); }, fragments);
  };
  EXPECT_TRUE(is_refused([&] { const auto scope = accelerator->no_sync(); }, {"accumulate()"}));
  EXPECT_TRUE(is_refused([&] { optimizer.step([] { return at::ones({}); }); }, {"closure"}));
  if (ranks > 1) {
    const auto waits_on_one = [&] {
      if (rank == 1) accelerator->wait_for_everyone();
    };
    EXPECT_TRUE(is_refused(waits_on_one, {"rank 1: wait_for_everyone()", "join_uneven_inputs()"}));
    EXPECT_TRUE(
        is_refused([&] { rank == 0 ? optimizer.step() : optimizer.zero_grad(); },
                   {"rank 0: optimizer.step()", "optimizer.zero_grad()", "join_test.cpp:"}));
  }
  const auto bypasses = [&] {
    loss_of(net, batch_at({})).backward();
    optimizer.step();
  };
  EXPECT_TRUE(is_refused(bypasses, {"accelerator.backward(loss)"}));
}

INSTANTIATE_TEST_SUITE_P(, Joining,
                         ::testing::Values(ShardingStrategy::NO_SHARD,
                                           ShardingStrategy::SHARD_OPTIMIZER,
                                           ShardingStrategy::FULL_SHARD,
                                           ShardingStrategy::HYBRID_SHARD));

}  // namespace
}  // namespace accel::tests
