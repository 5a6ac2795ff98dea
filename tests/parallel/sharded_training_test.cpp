// What sharding composes with. Kinds of model are in parity_test.cpp.
#include "support/pairs.hpp"
#include "support/training.hpp"

namespace accel::tests {
namespace {

using enum ShardingStrategy;
using namespace torch::optim;

class ShardedTraining : public RankTest, public ::testing::WithParamInterface<ShardingStrategy> {
 protected:
  void SetUp() override {
    ACCEL_REQUIRE_RANKS(2);
    if (!is_parameters_turn(2)) {
      ACCEL_REQUIRE_SLOW();
    }
    use({});
  }
  void use(Options options) {
    errors_of([&] { restart(sharded(GetParam(), std::move(options))); });
  }

  /// The oracle's share of one batch per rank.
  void backward_alone(int64_t update, int64_t micro_batch = 0) {
    for (int other = 0; other < ranks; ++other) {
      (loss_of(oracle, batch_at({update, micro_batch, other})) / ranks).backward();
    }
  }

  AssertionResult matches_oracle() {
    return match(accelerator->get_state_dict(accelerator->prepare(net)).values(),
                 oracle->parameters());
  }

  torch::nn::Sequential net = make_mlp();
  torch::nn::Sequential oracle = make_mlp();
};

// Steps by the sign of a running sum.
struct SignDescent : SGD, ElementWiseOptimizer {
  explicit SignDescent(const Weights& weights) : SGD(weights, 0.0) {}
  at::Tensor step(LossClosure /*closure*/) override {
    const torch::NoGradGuard no_gradients;
    for (const auto& weight : param_groups()[0].params()) {
      at::Tensor& sum = sums[weight.unsafeGetTensorImpl()];
      sum = sum.defined() ? sum + weight.grad() : weight.grad().clone();
      weight.sub_(sum.sign(), 0.01);
    }
    return {};
  }
  std::map<void*, at::Tensor> sums;
};

TEST_P(ShardedTraining, TakesEveryElementWiseOptimizerAndGroups) {
  const MakeOptimizer in_groups = [](const Weights& weights) {
    auto adam = std::make_unique<Adam>(Weights{weights[0], weights[3]},
                                       AdamOptions(0.01).eps(1e-4).amsgrad(true));
    adam->add_param_group(
        {{weights[1], weights[2], weights[4], weights[5]},
         std::make_unique<AdamOptions>(AdamOptions(0.03).eps(1e-4).weight_decay(0.1))});
    return adam;
  };
  EXPECT_TRUE(trains_like_one_process(
      {.optimizers = {
           in_groups, [](const Weights& all) { return std::make_unique<SignDescent>(all); },
           [](const Weights& all) {
             return std::make_unique<Adagrad>(all, AdagradOptions().initial_accumulator_value(0.1));
           },
           [](const Weights& all) {
             return std::make_unique<RMSprop>(
                 all, RMSpropOptions().eps(1e-3).centered(true).momentum(0.5));
           }}}));
}

TEST_P(ShardedTraining, RefusesWhatNeedsWholeTensors) {
  EXPECT_TRUE(refuses([&] { accelerator->local_sgd(2, [] {}); }, {"NO_SHARD"}));
  EXPECT_TRUE(refuses([&] { accelerator->register_comm_hook([](const auto&) {}); }, {"NO_SHARD"}));
  EXPECT_TRUE(refuses([&] { use({.comm_hook = DDPCommunicationHookType::FP16}); }, {"NO_SHARD"}));
}

TEST_P(ShardedTraining, TakesAnOptimizerThatHasSteppedAndIsPreparedFirst) {
  const auto plain = make_adamw(net->parameters());
  const auto oracle_optimizer = make_adamw(oracle->parameters());
  for (const auto& [mlp, adamw] :
       {std::pair(net, plain.get()), std::pair(oracle, oracle_optimizer.get())}) {
    loss_of(mlp, batch_at({})).backward();
    adamw->step();
    adamw->zero_grad();
  }
  const auto optimizer = accelerator->prepare(*plain);
  static_cast<void>(accelerator->prepare(net));  // The optimizer keeps it prepared.
  accelerator->backward(loss_of(net, batch_at({1, 0, rank})));
  optimizer.step();
  backward_alone(1);
  oracle_optimizer->step();
  EXPECT_TRUE(matches_oracle());
  const auto& state = *plain->state().at(net->parameters()[0].unsafeGetTensorImpl());
  EXPECT_LE(static_cast<const AdamWParamState&>(state).exp_avg().numel(), 37 * 6 / 2);
}

TEST_P(ShardedTraining, FollowsEveryWayOfClearingOrKeepingGradients) {
  const auto plain = make_sgd(net->parameters());
  const auto oracle_optimizer = make_sgd(oracle->parameters());
  const auto [model, optimizer] = accelerator->prepare(net, *plain);
  for (int64_t update = 0; update < 7; ++update) {
    if (update == 2) {
      const auto alone = accelerator->no_sync();
      accelerator->backward(loss_of(net, batch_at({update, 1, rank})));
      backward_alone(update, 1);
    }
    const auto loss = loss_of(net, batch_at({update, 0, rank}));
    update == 1 ? loss.backward() : accelerator->backward(loss);
    backward_alone(update);
    optimizer.step();
    oracle_optimizer->step();
    if (update == 0 || update == 1) net->zero_grad(update == 0);
    if (update == 2 || update == 3) plain->zero_grad(update == 2);
    if (update == 4) optimizer.zero_grad(false);
    if (update < 5) oracle->zero_grad();
    ASSERT_TRUE(matches_oracle()) << "update " << update;
  }
}

TEST_P(ShardedTraining, WeighsLossesAndKeepsEarlierGradientsApart) {
  use({.gradient_accumulation_steps = 3});
  const auto plain = make_sgd(net->parameters());
  const auto oracle_optimizer = make_sgd(oracle->parameters());
  const auto [model, optimizer] = accelerator->prepare(net, *plain);
  const auto rows = [](Place place) {
    return std::array{5, 0, 1, 40}.at((place.rank + place.micro_batch) % 4);
  };
  for (int64_t update = 0; update < 2; ++update) {
    std::vector<at::Tensor> losses;
    int total = 0;
    for (int64_t micro_batch = 0; micro_batch < 3; ++micro_batch) {
      for (int other = 0; other < ranks; ++other) {
        const Place place{update, micro_batch, other};
        total += rows(place);
        if (rows(place) > 0)
          losses.push_back(loss_of(oracle, batch_at(place, rows(place))) * rows(place));
      }
      const Place own{update, micro_batch, rank};
      const auto scope = accelerator->accumulate();
      accelerator->backward(loss_of(net, batch_at(own, rows(own))), rows(own));
      optimizer.step();
    }
    (at::stack(losses).sum() / total).backward();
    oracle_optimizer->step();
  }
  EXPECT_TRUE(matches_oracle());
}

TEST_P(ShardedTraining, CountsEachElementOnceInTheNormBesideIgnoredModules) {
  use({.ignored_modules = "2"});
  const auto model = accelerator->prepare(net);
  accelerator->backward(loss_of(net, batch_at({0, 0, rank})));
  backward_alone(0);
  EXPECT_TRUE(match({net->parameters()[2].grad()}, {oracle->parameters()[2].grad()}));
  for (const double order : {1.0, 2.0}) {
    EXPECT_NEAR(accelerator->clip_grad_norm_(net->parameters(), 0.1, order).item<double>(),
                torch::nn::utils::clip_grad_norm_(oracle->parameters(), 0.1, order), 1e-12);
  }
  EXPECT_TRUE(trains_like_one_process({}));
}

TEST_P(ShardedTraining, GivesTheResultOfReplicasInMixedPrecision) {
  const auto train = [&](Options options) {
    options.gradient_accumulation_steps = 2;
    options.mixed_precision = PrecisionType::FP16;
    options.scaler.init_scale = 1 << 20;
    errors_of([&] { restart(options); });
    auto mlp = make_float_mlp();
    const auto plain = make_sgd(mlp->parameters());
    const auto [model, optimizer] = accelerator->prepare(mlp, *plain);
    for (int64_t index = 0; index < 12; ++index) {
      const auto scope = accelerator->accumulate();
      const Batch batch = float_batch_at({index / 2, index % 2, rank});
      accelerator->backward(at::mse_loss(checkpoint(model, batch.data), batch.target));
      optimizer.step();
      optimizer.zero_grad();
    }
    EXPECT_LT(accelerator->scaler().get_scale(), 1 << 20);
    EXPECT_FALSE(accelerator->optimizer_step_was_skipped());
    return accelerator->get_state_dict(model).values();
  };
  const bool gathers = GetParam() == FULL_SHARD || GetParam() == HYBRID_SHARD;
  const Options options{.amp_level = gathers ? AmpLevel::O1 : AmpLevel::O2};
  const Weights replicated = train(options);
  EXPECT_TRUE(match(train(sharded(GetParam(), options)), replicated, 1e-6));
}

TEST_P(ShardedTraining, SkipsOnAllRanksWhenOneShardOverflows) {
  use({.scaler = {.enabled = true}});
  const auto plain = make_sgd(net->parameters());
  const auto [model, optimizer] = accelerator->prepare(net, *plain);
  const auto corner = net->parameters()[0][0][0] * (rank == ranks - 1 ? std::nan("") : 1);
  accelerator->backward(loss_of(net, batch_at({})) + corner);
  optimizer.step();
  EXPECT_TRUE(optimizer.step_was_skipped());
  EXPECT_TRUE(matches_oracle());
}

TEST_P(ShardedTraining, RecoversFromOneRankRunningOutOfMemoryInBackward) {
  use({.bucket_cap_mb = 1e-4, .overlap_communication = true});
  const auto train = [&](int64_t size) {
    if (size == 2) {
      const auto model = accelerator->prepare(make_mlp());
      const auto inputs = batch_at({}).data.requires_grad_();
      if (rank == 1) inputs.register_hook([](const auto&) { throw std::bad_alloc(); });
      accelerator->backward(model(inputs).sum());
    }
    EXPECT_TRUE(trains_like_one_process({.optimizers = {make_sgd}}));
  };
  EXPECT_EQ(accelerator->find_executable_batch_size(train, 2), 1);
}

INSTANTIATE_TEST_SUITE_P(, ShardedTraining,
                         ::testing::Values(SHARD_OPTIMIZER, SHARD_GRAD_OP, FULL_SHARD, HYBRID_SHARD,
                                           HYBRID_SHARD_ZERO2));

}  // namespace
}  // namespace accel::tests
