#include "support/training.hpp"

namespace accel::tests {
namespace {

using namespace torch::optim;
using torch::nn::Sequential;

class Optimizers : public RankTest {
 protected:
  /// The mean of `loss` over all ranks' batches.
  at::Tensor mean_loss(int64_t update, const std::function<at::Tensor(const Batch&)>& loss) const {
    auto sum = at::zeros({}, at::kDouble);
    for (int other = 0; other < ranks; ++other) sum = sum + loss(batch_at({update, 0, other}));
    return sum / ranks;
  }

  void step_oracle(Optimizer& optimizer, int64_t update) {
    optimizer.zero_grad();
    mean_loss(update, [&](const Batch& batch) { return loss_of(oracle, batch); }).backward();
    optimizer.step();
  }

  void step(const PreparedOptimizer& optimizer, int64_t update) {
    optimizer.zero_grad();
    accelerator->backward(loss_of(net, batch_at({update, 0, rank})));
    optimizer.step();
  }

  Sequential oracle = make_mlp();
  Sequential net = make_mlp();
};

double rate_of(Optimizer& optimizer) { return optimizer.param_groups()[0].options().get_lr(); }

TEST_F(Optimizers, OfEveryKindAndSettingMatchOneProcess) {
  struct HalvingSgd : SGD {
    using SGD::SGD;
    at::Tensor step(LossClosure closure) override {
      for (const auto& weight : param_groups()[0].params()) weight.mutable_grad().div_(2);
      return SGD::step(std::move(closure));
    }
  };
  EXPECT_TRUE(trains_like_one_process(
      {.optimizers = {
           maker<SGD>(SGDOptions(0.1)),
           maker<SGD>(SGDOptions(0.1).momentum(0.8).dampening(0.3)),
           maker<SGD>(SGDOptions(0.1).momentum(0.8).nesterov(true).weight_decay(0.1)),
           maker<Adam>(AdamOptions(0.01).weight_decay(0.1).eps(1e-4)),
           maker<Adam>(AdamOptions(0.01).amsgrad(true).betas({0.5, 0.6}).eps(1e-4)),
           maker<AdamW>(AdamWOptions(0.01).amsgrad(true).weight_decay(0.3).eps(1e-4)),
           maker<RMSprop>(RMSpropOptions(0.01).momentum(0.5).eps(1e-4)),
           maker<Adagrad>(AdagradOptions(0.01).eps(1e-4)),
           maker<HalvingSgd>(SGDOptions(0.1).momentum(0.5)),
       }}));
}

TEST_F(Optimizers, ShareAnUpdateThatTakesSeveralTurns) {
  const auto wide = [] {
    using torch::nn::Linear;
    Sequential model(Linear(6, 1301), torch::nn::Tanh(), Linear(1301, 1001), Linear(1001, 3));
    model->to(at::kDouble);
    return Problem{model.ptr(),
                   [model](const Batch& batch, Place) { return loss_of(model, batch); }};
  };
  EXPECT_TRUE(trains_like_one_process(
      {.make_problem = wide, .updates = 2, .tolerance = 1e-9, .optimizers = {make_adamw}}));
}

TEST_F(Optimizers, KeepTheirGroupsAndTakeANewOneLater) {
  const auto grouped = [](const Sequential& model) {
    return std::make_unique<AdamW>(model->ptr(0)->parameters(), AdamWOptions(0.01).eps(1e-4));
  };
  const auto add_group = [](Optimizer& optimizer, const Sequential& model) {
    auto settings = std::make_unique<AdamWOptions>(AdamWOptions(0.03).weight_decay(0).eps(1e-4));
    optimizer.add_param_group({model->ptr(4)->parameters(), std::move(settings)});
  };
  const auto expected = grouped(oracle);
  const auto adamw = grouped(net);
  const auto optimizer = accelerator->prepare(*adamw);
  for (int64_t update = 0; update < 5; ++update) {
    if (update == 2) {
      add_group(*expected, oracle);
      add_group(*adamw, net);
    }
    step_oracle(*expected, update);
    step(optimizer, update);
  }
  EXPECT_TRUE(match(net->parameters(), oracle->parameters()));
}

TEST_F(Optimizers, SynchroniseTensorsOutsideAnyModule) {
  const auto expected = at::ones({6, 3}, at::kDouble).requires_grad_();
  const auto loose = at::full({6, 3}, rank + 1.0, at::kDouble).requires_grad_();
  const auto oracle_adamw = make_adamw({expected});
  const auto adamw = make_adamw({loose});
  const auto optimizer = accelerator->prepare(*adamw);
  for (int64_t update = 0; update < 3; ++update) {
    mean_loss(update, [&](const Batch& batch) { return batch.data.mm(expected).std(); }).backward();
    oracle_adamw->step();
    accelerator->backward(batch_at({update, 0, rank}).data.mm(loose).std());
    optimizer.step();
  }
  EXPECT_TRUE(match({loose}, {expected}));
}

TEST_F(Optimizers, OfAGanTakeTurns) {
  const auto make_critic = [] {
    Sequential critic(torch::nn::Linear(3, 5), torch::nn::Tanh(), torch::nn::Linear(5, 1));
    critic->to(at::kDouble);
    return critic;
  };
  const auto critic_loss = [](Sequential maker, Sequential critic, const Batch& batch) {
    return critic->forward(maker->forward(batch.data).detach()).mean() -
           critic->forward(batch.target).mean();
  };
  const auto maker_loss = [](Sequential maker, Sequential critic, const Batch& batch) {
    return -critic->forward(maker->forward(batch.data)).mean();
  };
  torch::manual_seed(0);
  const auto oracle_critic = make_critic();
  torch::manual_seed(rank);
  const auto critic = make_critic();
  const std::array plain{make_sgd(oracle_critic->parameters()), make_adamw(oracle->parameters()),
                         make_sgd(critic->parameters()), make_adamw(net->parameters())};
  const auto [first, second, critic_optimizer, maker_optimizer] =
      accelerator->prepare(critic, net, *plain[2], *plain[3]);
  for (int64_t update = 0; update < 4; ++update) {
    plain[0]->zero_grad();
    mean_loss(update, std::bind_front(critic_loss, oracle, oracle_critic)).backward();
    plain[0]->step();
    plain[1]->zero_grad();
    mean_loss(update, std::bind_front(maker_loss, oracle, oracle_critic)).backward();
    plain[1]->step();

    const Batch batch = batch_at({update, 0, rank});
    const auto scope = accelerator->accumulate();
    critic_optimizer.zero_grad();
    accelerator->backward(critic_loss(net, critic, batch));
    critic_optimizer.step();
    maker_optimizer.zero_grad();
    accelerator->backward(maker_loss(net, critic, batch));
    maker_optimizer.step();
  }
  EXPECT_TRUE(match(net->parameters(), oracle->parameters()));
  EXPECT_TRUE(match(critic->parameters(), oracle_critic->parameters()));
}

TEST_F(Optimizers, WithAClosureSearchTheSameLineOnAllRanks) {
  const auto settings = LBFGSOptions(1).max_iter(4).line_search_fn("strong_wolfe");
  LBFGS expected(oracle->parameters(), settings);
  LBFGS lbfgs(net->parameters(), settings);
  const auto optimizer = accelerator->prepare(lbfgs);
  const auto expected_loss = expected.step([&] {
    expected.zero_grad();
    auto loss = mean_loss(0, [&](const Batch& batch) { return loss_of(oracle, batch); });
    loss.backward();
    return loss;
  });
  const auto first_loss = optimizer.step([&] {
    optimizer.zero_grad();
    auto loss = loss_of(net, batch_at({.rank = rank}));
    accelerator->backward(loss);
    return loss;
  });
  EXPECT_TRUE(close(first_loss, expected_loss));
  EXPECT_TRUE(match(net->parameters(), oracle->parameters(), 1e-9));
  EXPECT_TRUE(refuses([&] { optimizer.step(); }, {"step(closure)"}));
}

TEST_F(Optimizers, WithAClosureWeighEachOfItsLosses) {
  const auto weight = at::ones({1}, at::kDouble).requires_grad_();
  LBFGS lbfgs({weight}, LBFGSOptions().max_iter(1));
  const auto optimizer = accelerator->prepare(lbfgs);
  const auto closure_returning = [&](double multiple) {
    return [&, multiple] {
      optimizer.zero_grad();
      const auto everywhere = weight.sum() * (rank + 1);
      const auto on_first = weight.sum() * (rank == 0 ? 2 : NAN);
      accelerator->backward(everywhere, rank + 1);
      accelerator->backward(on_first, rank == 0 ? 4 : 0);
      return multiple == 1 ? everywhere + on_first : everywhere * multiple + 100;
    };
  };
  const double expected = (((2.0 * ranks) + 1) / 3) + 2;
  EXPECT_NEAR(optimizer.step(closure_returning(1)).item<double>(), expected, 1e-12);
  EXPECT_NEAR(weight.grad().item<double>(), expected, 1e-12);
  if (ranks == 1) return;
  EXPECT_TRUE(refuses([&] { optimizer.step(closure_returning(3)); }, {"Return their sum"}));
}

TEST_F(Optimizers, SaveTheirWholeStateOnAnyRankAndLoadItAgain) {
  const auto expected = make_adamw(oracle->parameters());
  const auto adamw = make_adamw(net->parameters());
  const auto optimizer = accelerator->prepare(*adamw);
  for (int64_t update = 0; update < 6; ++update) {
    step_oracle(*expected, update);
    step(optimizer, update);
    std::stringstream file;
    torch::save(*adamw, file);
    if (update % 2 == 1) torch::load(*adamw, file);
  }
  EXPECT_TRUE(match(net->parameters(), oracle->parameters()));
}

TEST_F(Optimizers, WorkAloneAgainOnceTheAcceleratorIsGone) {
  const auto expected = make_adamw(oracle->parameters());
  const auto adamw = make_adamw(net->parameters());
  const auto optimizer = accelerator->prepare(*adamw);
  step_oracle(*expected, 0);
  step(optimizer, 0);
  accelerator.reset();
  for (const auto& [model, plain] : {std::pair(net, adamw.get()), {oracle, expected.get()}}) {
    plain->zero_grad();
    loss_of(model, batch_at({1, 0, rank})).backward();
    plain->step();
  }
  EXPECT_TRUE(close(net->parameters()[2], oracle->parameters()[2]));
  EXPECT_TRUE(
      refuses([&] { optimizer.step(); }, {"Accelerator that prepared this object is gone"}));
}

TEST_F(Optimizers, RefuseRatesThatDifferBetweenRanks) {
  ACCEL_REQUIRE_RANKS(2);
  SGD sgd(net->parameters(), 0.5);
  const auto optimizer = accelerator->prepare(sgd);
  if (rank > 0) sgd.param_groups()[0].options().set_lr(0.25);
  EXPECT_TRUE(refuses([&] { step(optimizer, 0); }, {"learning rate 0.5", "learning rate 0.25"}));
}

TEST_F(Optimizers, HaveTheirScheduleAdvancedOncePerUpdateOrPerEpoch) {
  restart({.gradient_accumulation_steps = 3});
  SGD sgd(net->parameters(), 1.0);
  SGD other(oracle->parameters(), 1.0);
  LinearDecayLR each_update(sgd, {.total_steps = 8});
  LinearDecayLR each_epoch(other, {.total_steps = 8});
  const auto [optimizer, scheduler, epoch_scheduler] =
      accelerator->prepare(sgd, each_update, each_epoch);
  for (int epoch = 0; epoch < 2; ++epoch) {
    for (int micro_batch = 0; micro_batch < 7; ++micro_batch) {
      const auto scope = accelerator->accumulate();
      step(optimizer, 0);
      scheduler.step();
    }
    epoch_scheduler.step();
  }
  EXPECT_EQ(rate_of(sgd), 0.5) << "14 micro-batches make 4 updates";
  EXPECT_EQ(rate_of(other), 0.75);
}

TEST_F(Optimizers, ReachAPlateauTogether) {
  SGD sgd(net->parameters(), 1.0);
  ReduceLROnPlateauScheduler plateau(sgd, ReduceLROnPlateauScheduler::min, 0.5, /*patience=*/0);
  const auto scheduler = accelerator->prepare(plateau);
  scheduler.step(10);
  // Better on all ranks but the first, and worse on average.
  scheduler.step(rank == 0 ? 20 : 9);
  EXPECT_EQ(rate_of(sgd), 0.5);
}

}  // namespace
}  // namespace accel::tests
