// Training loops as people write them, under accumulation. A window must equal one large batch.
#include "support/training.hpp"

namespace accel::tests {
namespace {

using torch::nn::Sequential;
using Body = std::function<void(const Batch&)>;

struct LoopCase {
  ShardingStrategy strategy;
  bool opens_scopes;
  bool has_loader;
};

class Loops : public RankTest, public ::testing::WithParamInterface<LoopCase> {
 protected:
  static constexpr int64_t window = 3;

  Loops() { restart(sharded(GetParam().strategy, {.gradient_accumulation_steps = window})); }

  /// Runs `body` on each of this rank's micro-batches. `position` is its place in the window.
  void train(int64_t updates, const Body& body) {
    const auto run = [&](int64_t index) {
      std::optional<Scope> scope;
      if (GetParam().opens_scopes) scope.emplace(accelerator->accumulate());
      update = index / window;
      position = index % window;
      body(batch_at({update, position, rank}));
    };
    if (!GetParam().has_loader) {
      for (const int64_t index : count_to(updates * window)) run(index);
      return;
    }
    for (const auto& row :
         accelerator->prepare(DataLoader(at::arange(updates * window * ranks), {})))
      run(row.item<int64_t>() / ranks);
  }

  [[nodiscard]] Batch whole_batch(int64_t number, const Numbers& positions = {0, 1, 2}) const {
    Weights data;
    Weights targets;
    for (const int64_t place : positions) {
      for (int other = 0; other < ranks; ++other) {
        const Batch batch = batch_at({number, place, other});
        data.push_back(batch.data);
        targets.push_back(batch.target);
      }
    }
    return {at::cat(data), at::cat(targets)};
  }

  void update_oracle(const Batch& batch) {
    oracle_sgd->zero_grad();
    loss_of(oracle, batch).backward();
    oracle_sgd->step();
  }

  AssertionResult has_weights_of(const PreparedModel<Sequential>& model, const Sequential& plain) {
    return match(accelerator->get_state_dict(model).values(), plain->parameters(), 1e-11);
  }

  static Sequential make_critic() {
    torch::manual_seed(1);
    Sequential critic(torch::nn::Linear(3, 5), torch::nn::Tanh(), torch::nn::Linear(5, 1));
    critic->to(at::kDouble);
    return critic;
  }

  int64_t update = 0;
  int64_t position = 0;
  Sequential oracle = make_mlp();
  Sequential net = make_mlp();
  std::unique_ptr<torch::optim::Optimizer> oracle_sgd = make_sgd(oracle->parameters());
  std::unique_ptr<torch::optim::Optimizer> sgd = make_sgd(net->parameters());
};

TEST_P(Loops, MayClearThroughTheModuleOrTheOptimizerBeforeOrAfter) {
  const auto model = accelerator->prepare(net);
  const auto optimizer = accelerator->prepare(*sgd);
  train(8, [&](const Batch& batch) {
    const auto clear = [&] {
      const bool set_to_none = update % 2 == 0;
      update % 4 < 2 ? model->zero_grad(set_to_none) : optimizer.zero_grad(set_to_none);
    };
    if (update >= 4) clear();
    accelerator->backward(loss_of(net, batch), {});
    EXPECT_EQ(accelerator->sync_gradients(), position == window - 1);
    optimizer.step();
    if (update < 4) clear();
  });
  for (const int64_t number : count_to(8)) update_oracle(whole_batch(number));
  EXPECT_TRUE(has_weights_of(model, oracle));
}

TEST_P(Loops, TrainAGanWhoseCriticIsNotFrozen) {
  const auto critic_loss = [](Sequential maker, Sequential critic, const Batch& batch) {
    return critic->forward(maker->forward(batch.data)).mean() -
           critic->forward(batch.target).mean();
  };
  const auto maker_loss = [](Sequential maker, Sequential critic, const Batch& batch) {
    return critic->forward(maker->forward(batch.data)).square().mean();
  };
  const auto critic = make_critic();
  const auto oracle_critic = make_critic();
  // Its rate is 0, since the generator of one large batch would meet the updated critic.
  const auto settings = torch::optim::SGDOptions(0).momentum(0.5);
  torch::optim::SGD critic_sgd(critic->parameters(), settings);
  const auto maker = accelerator->prepare(net);
  const auto judge = accelerator->prepare(critic);
  const auto maker_optimizer = accelerator->prepare(*sgd);
  const auto critic_optimizer = accelerator->prepare(critic_sgd);
  std::vector<double> norms;
  train(3, [&](const Batch& batch) {
    update == 1 ? judge->zero_grad() : critic_optimizer.zero_grad();
    accelerator->backward(critic_loss(net, critic, batch));
    const auto norm = accelerator->clip_grad_norm_(critic->parameters(), 1e9);
    if (position == window - 1) norms.push_back(norm.item<double>());
    critic_optimizer.step();
    update == 1 ? maker->zero_grad(false) : maker_optimizer.zero_grad();
    accelerator->backward(maker_loss(net, critic, batch));
    maker_optimizer.step();
  });
  for (const int64_t number : count_to(3)) {
    oracle_critic.ptr()->zero_grad();
    critic_loss(oracle, oracle_critic, whole_batch(number)).backward();
    EXPECT_NEAR(norms.at(number),
                torch::nn::utils::clip_grad_norm_(oracle_critic->parameters(), 1e9), 1e-12);
    oracle_sgd->zero_grad();
    maker_loss(oracle, oracle_critic, whole_batch(number)).backward();
    oracle_sgd->step();
  }
  EXPECT_TRUE(has_weights_of(maker, oracle));
}

TEST_P(Loops, MayThrowAwayAFirstBackwardInEachMicroBatch) {
  const auto model = accelerator->prepare(net);
  const auto optimizer = accelerator->prepare(*sgd);
  train(2, [&](const Batch& batch) {
    accelerator->backward(net->forward(batch.data).sum());
    optimizer.zero_grad();
    accelerator->backward(loss_of(net, batch));
    optimizer.step();
    optimizer.zero_grad();
  });
  for (const int64_t number : count_to(2)) update_oracle(whole_batch(number));
  EXPECT_TRUE(has_weights_of(model, oracle));
}

TEST_P(Loops, MaySkipAWindowOrAMicroBatch) {
  const auto model = accelerator->prepare(net);
  const auto optimizer = accelerator->prepare(*sgd);
  // Nothing else tells a skipped micro-batch from a backward that is thrown away.
  const bool is_marked = GetParam().opens_scopes || GetParam().has_loader;
  train(3, [&](const Batch& batch) {
    const bool skips_window = update == 1 && position == 2;
    const bool is_bad = is_marked && update != 1 && position == update / 2;
    const bool has_two_losses = is_marked && position == 0;
    if (has_two_losses) accelerator->backward(loss_of(net, batch) * 0);
    accelerator->backward(loss_of(net, batch) * (is_bad ? NAN : 1));
    if (!skips_window && !is_bad) optimizer.step();
    optimizer.zero_grad();
  });
  update_oracle(is_marked ? whole_batch(0, {1, 2}) : whole_batch(0));
  update_oracle(is_marked ? whole_batch(2, {0, 2}) : whole_batch(2));
  EXPECT_TRUE(has_weights_of(model, oracle));
}

TEST_P(Loops, MayStepOnlyWhenTheWindowCloses) {
  const auto model = accelerator->prepare(net);
  const auto optimizer = accelerator->prepare(*sgd);
  const auto loop = [&] {
    train(2, [&](const Batch& batch) {
      accelerator->backward(loss_of(net, batch));
      if (accelerator->sync_gradients()) optimizer.step();
      optimizer.zero_grad();
    });
  };
  if (!GetParam().opens_scopes && !GetParam().has_loader) {
    EXPECT_TRUE(refuses(loop, {"where a micro-batch ends", "accumulate()"}));
    return;
  }
  loop();
  for (const int64_t number : count_to(2)) update_oracle(whole_batch(number));
  EXPECT_TRUE(has_weights_of(model, oracle));
}

TEST_P(Loops, KeepTheMomentumOfAnUnusedWeightWhenTheyZeroGradients) {
  const auto used_once = at::zeros({2}, at::kDouble).requires_grad_();
  const auto always_used = at::zeros({2}, at::kDouble).requires_grad_();
  torch::optim::SGD momentum({used_once, always_used}, torch::optim::SGDOptions(1).momentum(0.5));
  const auto optimizer = accelerator->prepare(momentum);
  train(3, [&](const Batch& /*batch*/) {
    accelerator->backward((update == 0 ? always_used + used_once : always_used).sum());
    optimizer.step();
    optimizer.zero_grad(/*set_to_none=*/false);
  });
  EXPECT_TRUE(match({used_once}, {at::full({2}, -1.75, at::kDouble)}));
}

TEST_P(Loops, ApplyLibTorchsClippingOnceToTheWholeWindow) {
  restart({.gradient_accumulation_steps = window});
  const auto model = accelerator->prepare(net);
  const auto optimizer = accelerator->prepare(*sgd);
  train(3, [&](const Batch& batch) {
    accelerator->backward(loss_of(net, batch));
    torch::nn::utils::clip_grad_norm_(net->parameters(), 0.02);
    optimizer.step();
    optimizer.zero_grad();
  });
  for (const int64_t number : count_to(3)) {
    oracle_sgd->zero_grad();
    loss_of(oracle, whole_batch(number)).backward();
    EXPECT_GT(torch::nn::utils::clip_grad_norm_(oracle->parameters(), 0.02), 0.02);
    oracle_sgd->step();
  }
  EXPECT_TRUE(has_weights_of(model, oracle));
}

TEST_P(Loops, DropTheWindowOfABackwardThatThrows) {
  const auto model = accelerator->prepare(net);
  const auto optimizer = accelerator->prepare(*sgd);
  train(1, [&](const Batch& batch) {
    const auto hidden = net[0]->as<torch::nn::Linear>()->forward(batch.data);
    hidden.register_hook([](const at::Tensor&) { throw Error("out of memory"); });
    if (position == 1) {
      const auto half = [&] { accelerator->backward(hidden.sum() + net->parameters()[3].sum()); };
      EXPECT_TRUE(refuses(half, {"out of memory"}));
    } else {
      accelerator->backward(loss_of(net, batch));
    }
    optimizer.step();
    optimizer.zero_grad();
  });
  update_oracle(whole_batch(0, {2}));
  EXPECT_TRUE(has_weights_of(model, oracle));
}

TEST_P(Loops, AverageCrossEntropyOverAllCountedTargets) {
  namespace functional = torch::nn::functional;
  const auto classify = [](Sequential model, const Batch& batch, int64_t number) {
    const auto labels = batch.target.argmax(1).masked_fill(batch.target.select(1, 0) > 0.2, -100);
    auto options = functional::CrossEntropyFuncOptions().label_smoothing(number == 1 ? 0.1 : 0);
    if (number == 2) options.weight(at::tensor({1.0, 2.0, 5.0}, at::kDouble));
    const auto logits = model->forward(batch.data);
    return number == 3 ? functional::cross_entropy(logits.t().reshape({1, 3, 1, -1}),
                                                   labels.view({1, 1, -1}))
                       : functional::cross_entropy(logits, labels, options);
  };
  const auto model = accelerator->prepare(net);
  const auto optimizer = accelerator->prepare(*sgd);
  train(4, [&](const Batch& batch) {
    accelerator->backward(classify(net, batch, update));
    optimizer.step();
    optimizer.zero_grad();
  });
  for (const int64_t number : count_to(4)) {
    oracle_sgd->zero_grad();
    classify(oracle, whole_batch(number), number).backward();
    oracle_sgd->step();
  }
  EXPECT_TRUE(has_weights_of(model, oracle));
}

TEST_P(Loops, TakeTheGradientOfAnOutput) {
  const auto model = accelerator->prepare(net);
  const auto optimizer = accelerator->prepare(*sgd);
  train(1, [&](const Batch& batch) {
    const auto output = model(batch.data);
    accelerator->backward(output, 2 * (output - batch.target) / output.numel());
    optimizer.step();
  });
  update_oracle(whole_batch(0));
  EXPECT_TRUE(has_weights_of(model, oracle));
  EXPECT_TRUE(refuses([&] { accelerator->backward(at::ones({}), at::ones({})); }, {"count.item"}));
}

TEST_P(Loops, AreRefusedIfAnOptimizerCanNeverUpdate) {
  const auto optimizer = accelerator->prepare(*sgd);
  const auto critic = make_critic();
  const auto critic_sgd = make_sgd(critic->parameters());
  const auto critic_optimizer = accelerator->prepare(*critic_sgd);
  const auto body = [&](const Batch& batch) {
    accelerator->backward(loss_of(net, batch));
    optimizer.step();
    optimizer.zero_grad();
    if (position != 0) return;
    accelerator->backward(critic.ptr()->forward(batch.target).mean());
    critic_optimizer.step();
  };
  EXPECT_TRUE(refuses([&] { train(20, body); }, {"no update in 16 accumulation windows"}));
}

TEST_P(Loops, AreRefusedIfTheyMixInAPlainBackward) {
  const auto model = accelerator->prepare(net);
  const auto optimizer = accelerator->prepare(*sgd);
  const auto body = [&](const Batch& batch) {
    accelerator->backward(loss_of(net, batch));
    net->parameters()[1].sum().backward();
    optimizer.step();
  };
  EXPECT_TRUE(refuses([&] { train(1, body); }, {"the gradient of 0.bias", "backward()"}));
}

INSTANTIATE_TEST_SUITE_P(, Loops,
                         ::testing::Values(LoopCase{ShardingStrategy::NO_SHARD, true, false},
                                           LoopCase{ShardingStrategy::NO_SHARD, false, true},
                                           LoopCase{ShardingStrategy::NO_SHARD, false, false},
                                           LoopCase{ShardingStrategy::SHARD_OPTIMIZER, true, true},
                                           LoopCase{ShardingStrategy::FULL_SHARD, false, true}));

class LoopsWithoutScopes : public RankTest {};

TEST_F(LoopsWithoutScopes, AreRefusedIfTheyAlsoAccumulateByHand) {
  restart({.gradient_accumulation_steps = 2});
  const auto net = make_mlp();
  const auto sgd = make_sgd(net->parameters());
  const auto optimizer = accelerator->prepare(*sgd);
  const auto loop = [&] {
    for (const auto& row : accelerator->prepare(DataLoader(at::arange(8 * ranks), {})))
      accelerator->backward(loss_of(net, batch_at({row.item<int64_t>()})));
  };
  EXPECT_TRUE(refuses(loop, {"steps is 2", "without optimizer.step()"}));
}

TEST_F(LoopsWithoutScopes, EndAWindowWithTheEpochAndWithTheLastRankThatJoins) {
  restart({.gradient_accumulation_steps = 2});
  const auto weight = at::zeros({1}, at::kDouble).requires_grad_();
  torch::optim::SGD sgd({weight}, 1);
  const auto optimizer = accelerator->prepare(sgd);
  const auto step = [&](double slope) {
    accelerator->backward(weight.sum() * slope);
    optimizer.step();
    optimizer.zero_grad();
  };
  for (const auto& row : accelerator->prepare(DataLoader(at::arange(3 * ranks), {})))
    step(row.item<int64_t>() < int64_t{2} * ranks ? 1 : 10);
  EXPECT_EQ(weight.item<double>(), -11);
  accelerator->join_uneven_inputs([&] {
    for (int batch = 0; batch < (rank == 0 ? 4 : 1); ++batch) step(batch < 2 ? 100 : 1000);
  });
  EXPECT_TRUE(match({weight}, {at::full({1}, -1111, at::kDouble)}, 1e-9));
}

}  // namespace
}  // namespace accel::tests
