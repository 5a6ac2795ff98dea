// What a program prepares, registers or adds only after a load.
#include "support/trainer.hpp"

namespace accel::tests {
namespace {

using namespace torch::optim;

class Late : public CheckpointTest {
 protected:
  Named weights_of(const PreparedModel<torch::nn::Sequential>& model) {
    Named weights;
    for (const auto& item : accelerator->get_state_dict(model)) weights[item.key()] = item.value();
    return weights;
  }

  enum class Rates : std::uint8_t { Cosine, Steps, ByHand };

  /// Thaws the first layer before update 2, and saves after update 4 unless it has resumed.
  template <typename Kind>
  Named unfreeze(const Options& options, Rates rates) {
    restart_with(options);
    auto net = make_mlp();
    const Weights all = net->parameters();
    const Weights body(all.begin(), all.begin() + 2);
    for (const auto& weight : body) weight.requires_grad_(false);
    Kind adam(Weights(all.begin() + 2, all.end()), AdamOptions(0.01));
    CosineDecayLR cosine(adam, {.total_steps = 9});
    StepLR steps(adam, 2, 0.5);
    const auto [model, optimizer, scheduler] = accelerator->prepare(
        net, adam, rates == Rates::Cosine ? static_cast<LRScheduler&>(cosine) : steps);
    int64_t update = 0;
    accelerator->register_for_checkpointing(update);
    const bool has_resumed = accelerator->resume();
    while (update < 7) {
      if (update >= 2 && adam.param_groups().size() == 1) {
        for (const auto& weight : body) weight.requires_grad_(true);
        adam.add_param_group({body, std::make_unique<AdamOptions>(0.003)});
      }
      if (rates == Rates::Steps) scheduler.step();
      for (auto& group : adam.param_groups()) {
        if (rates == Rates::ByHand) group.options().set_lr(0.01 / static_cast<double>(update + 1));
      }
      const Batch batch = batch_at({update, 0, rank});
      accelerator->backward(at::mse_loss(model(batch.data), batch.target));
      optimizer.step();
      if (rates == Rates::Cosine) scheduler.step();
      optimizer.zero_grad();
      if (++update == 4 && !has_resumed) accelerator->save_state();
    }
    return weights_of(model);
  }
};

struct SelfSavingAdam : Adam {
  using Adam::Adam;
};

TEST_F(Late, GroupsOfGradualUnfreezingResumeExactly) {
  for (const Rates rates : {Rates::Cosine, Rates::Steps, Rates::ByHand}) {
    Options options{.project_dir = folder / std::to_string(static_cast<int>(rates))};
    if (rates == Rates::Cosine) {
      options.state_dict_type = StateDictType::SHARDED_STATE_DICT;
      options = sharded(ShardingStrategy::FULL_SHARD, options);
    }
    const Named expected = unfreeze<Adam>(options, rates);
    EXPECT_TRUE(identical(unfreeze<Adam>(options, rates), expected)) << static_cast<int>(rates);
  }
  const Named expected = unfreeze<SelfSavingAdam>({}, Rates::Steps);
  EXPECT_TRUE(identical(unfreeze<SelfSavingAdam>({}, Rates::Steps), expected));
}

TEST_F(Late, ObjectsOfEveryKindGetTheirState) {
  const auto run = [&] {
    restart_with(sharded(ShardingStrategy::SHARD_GRAD_OP));
    auto net = make_mlp();
    const auto model = accelerator->prepare(net);
    const bool has_resumed = accelerator->resume();
    int64_t update = 0;
    accelerator->register_for_checkpointing(update);
    const auto loader =
        accelerator->prepare(DataLoader(batch_at({}, 40).data, {.batch_size = 1, .shuffle = true}));
    Weights weights = net->parameters();
    const auto gain =
        weights.emplace_back(torch::ones({1}, at::dtype(at::kDouble).requires_grad(true)));
    AdamW adamw(weights, 0.01);
    const auto optimizer = accelerator->prepare(adamw);
    LinearDecayLR decay(adamw, {.total_steps = 9, .warmup_steps = 2});
    const auto scheduler = accelerator->prepare(decay);
    for (const auto& rows : loader) {
      accelerator->backward((model(rows) * gain).square().mean());
      optimizer.step();
      scheduler.step();
      optimizer.zero_grad();
      if (++update == 3 && !has_resumed) accelerator->save_state();
      if (update == 6) break;
    }
    return weights_of(model);
  };
  const Named expected = run();
  EXPECT_TRUE(identical(run(), expected));
}

TEST_F(Late, ASecondScheduleFindsTheOptimizersOwnRateAfterALoad) {
  for (const bool is_first : {true, false}) {
    restart_with();
    std::array<std::optional<SGD>, 2> places;
    SGD& sgd = places.at(is_first ? 0 : 1).emplace(Weights{torch::ones({1})}, 2);
    const auto optimizer = accelerator->prepare(sgd);
    if (is_first) {
      const WarmupLR warmup(sgd, 4);
      accelerator->save_state();
      continue;
    }
    accelerator->resume();
    const CosineDecayLR cosine(sgd, {.total_steps = 4});
    EXPECT_EQ(sgd.param_groups()[0].options().get_lr(), 2);
  }
}

TEST_F(Late, TheModelAloneCanBeEvaluatedButNotTrained) {
  Named expected;
  {
    Trainer trainer;
    trainer.train(2, [&] { accelerator->save_state(); });
    expected = trainer.state();
  }
  restart_with();
  const Zoo net;
  const auto model = accelerator->prepare(net);
  EXPECT_TRUE(accelerator->resume());
  EXPECT_TRUE(net->gain.equal(expected.at("gain")));
  int64_t rows = 0;
  for (const auto& batch : accelerator->prepare(DataLoader(at::arange(29), {})))
    rows += accelerator->gather_for_metrics(batch).numel();
  EXPECT_EQ(rows, 29);

  EXPECT_TRUE(
      refuses([&] { accelerator->backward(model(torch::ones({2, 12})).sum()); },
              {"1 optimizer(s)", "1 scheduler(s)", "2 registered", "load_checkpoint_in_model()"}));
  EXPECT_TRUE(refuses([&] { accelerator->save_state(); }, {"save_state() would lose"}));
  SGD other(net->parameters(), 1);
  EXPECT_TRUE(refuses([&] { static_cast<void>(accelerator->prepare(other)); }, {"another kind"}));
}

TEST_F(Late, AGroupThatIsNotAddedAgainStopsTraining) {
  auto net = make_mlp();
  const Weights all = net->parameters();
  const auto model = accelerator->prepare(net);
  {
    SGD sgd(std::vector<OptimizerParamGroup>{Weights{all[0]}, Weights{all[1]}}, 1);
    const auto optimizer = accelerator->prepare(sgd);
    accelerator->save_state();
  }
  SGD sgd({all[0]}, 1);
  const auto optimizer = accelerator->prepare(sgd);
  accelerator->resume();
  EXPECT_TRUE(refuses([&] { optimizer.step(); }, {"1 parameter group(s)", "add_param_group()"}));
}

}  // namespace
}  // namespace accel::tests
