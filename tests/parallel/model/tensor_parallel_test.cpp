#include "support/divided.hpp"

namespace accel::tests {
namespace {

class TensorParallel : public DividedTest {
 protected:
  // Of four ranks, two divide each layer.
  [[nodiscard]] Options divided(Options options = {}) const {
    options.tp_size = std::min(ranks, 2);
    return options;
  }
};

TEST_F(TensorParallel, TrainsLikeOneProcess) {
  EXPECT_TRUE(trains_like_one_process({.tp_size = ranks}));
  EXPECT_TRUE(trains_like_one_process(divided({.gradient_accumulation_steps = 2, .debug = true})));
}

TEST_F(TensorParallel, SoDoesSequenceParallelismAlsoWithRecomputation) {
  EXPECT_TRUE(trains_like_one_process({.tp_size = ranks, .sequence_parallel = true}));
  EXPECT_TRUE(trains_like_one_process(divided({.sequence_parallel = true}), /*recomputes=*/true));
}

TEST_F(TensorParallel, SoDoesAWholeEmbeddingOrAGatheredLoss) {
  EXPECT_TRUE(trains_like_one_process(
      divided({.sequence_parallel = true, .vocab_parallel_embedding = false})));
  EXPECT_TRUE(trains_like_one_process(divided({.vocab_parallel_loss = false})));
}

TEST_F(TensorParallel, SoDoesEveryShardingStrategyBesideIt) {
  ACCEL_REQUIRE_RANKS(4);
  using enum ShardingStrategy;
  for (const auto strategy : {SHARD_OPTIMIZER, SHARD_GRAD_OP, FULL_SHARD}) {
    EXPECT_TRUE(trains_like_one_process(divided({.sharding_strategy = strategy,
                                                 .min_num_params = 1,
                                                 .sequence_parallel = strategy != SHARD_GRAD_OP})));
  }
  EXPECT_TRUE(exchanges_checkpoints(divided({.sharding_strategy = FULL_SHARD})));
}

TEST_F(TensorParallel, CheckpointsMoveToAndFromOneProcess) {
  EXPECT_TRUE(exchanges_checkpoints(divided()));
  EXPECT_TRUE(exchanges_checkpoints(divided({.sequence_parallel = true})));
}

TEST_F(TensorParallel, AStoredCheckpointOfVersion1WithFusedSlicesStillLoads) {
  restart({.tp_size = ranks % 2 == 0 ? 2 : 1});
  const torch::nn::Sequential net(
      ColumnParallelLinear(2, 6, ColumnParallelOptions{.parts = {4, 2}}), RowParallelLinear(6, 2));
  const auto model = accelerator->prepare(net);
  load_checkpoint_in_model(model, PROJECT_FOLDER "/tests/checkpoint/fixtures/v1_divided");
  for (const auto& item : accelerator->get_state_dict(model))
    EXPECT_EQ(numbers_of(item.value().flatten().to(at::kLong)), count_to(item.value().numel()))
        << item.key();
}

TEST_F(TensorParallel, LibTorchsArchivesHoldWholeWeightsOrAreRefused) {
  restart({.tp_size = ranks});
  const torch::nn::Sequential saved(RowParallelLinear(4, 2));
  torch::nn::Sequential net(RowParallelLinear(4, 2));
  std::stringstream archive;
  torch::save(saved, archive);
  torch::load(net, archive);
  const auto model = accelerator->prepare(net);
  EXPECT_TRUE(close(accelerator->get_state_dict(model)["0.weight"], saved->parameters()[0]));
  if (ranks == 1) return;
  EXPECT_TRUE(refuses([&] { torch::load(net, archive); }, {"one rank's slices"}));
  EXPECT_TRUE(refuses([&] { torch::save(net, archive); }, {"save_model()"}));
}

TEST_F(TensorParallel, EachRankKeepsItsShareAndAdagradsEarlyStateFollows) {
  restart({.tp_size = ranks});
  const auto adagrad = [](const Weights& weights) {
    return std::make_unique<torch::optim::Adagrad>(
        weights, torch::optim::AdagradOptions(0.1).initial_accumulator_value(0.5));
  };
  Oracle oracle(adagrad);
  DividedJob job(adagrad);
  EXPECT_EQ(job.net->named_parameters()["1.qkv.weight"].sizes(), Numbers({24 / ranks, 8}));
  EXPECT_EQ(job.net->named_parameters()["1.down.weight"].sizes(), Numbers({8, 16 / ranks}));
  EXPECT_TRUE(close(job.update(0), oracle.update(0)));
  EXPECT_TRUE(job.has_weights_of(oracle.net));
}

TEST_F(TensorParallel, WholeInputsAndOutputsWorkThroughThePlainCalls) {
  using namespace torch::nn;
  restart({.tp_size = ranks, .sequence_parallel = true});
  Sequential plain(Linear(6, 12), Tanh(), Linear(12, 5), Linear(5, 3));
  set_seed(0);
  const Sequential net(
      SplitSequence(0),
      ColumnParallelLinear(6, 12, ColumnParallelOptions{.parts = {8, 4}, .gather_output = true}),
      Tanh(), RowParallelLinear(12, 5), GatherSequence(), Linear(5, 3));
  const Sequential copy(std::dynamic_pointer_cast<SequentialImpl>(net->clone()));
  EXPECT_NE(copy->ptr(1)->as<ColumnParallelLinear>(), nullptr);
  const auto model = accelerator->prepare(copy);
  const Batch batch = float_batch_at({}, 8);
  plain->to(device());
  loss_of(plain, batch).backward();
  accelerator->backward(at::mse_loss(model(batch.data), batch.target));
  EXPECT_TRUE(close(model(batch.data), plain->forward(batch.data), 1e-6));
  EXPECT_NEAR(accelerator->clip_grad_norm_(copy->parameters(), 1e9).item<double>(),
              utils::clip_grad_norm_(plain->parameters(), 1e9), 1e-5);
}

TEST_F(TensorParallel, TheCrossEntropyFollowsLibTorchsOptions) {
  restart({.tp_size = ranks});
  using Loss = torch::nn::functional::CrossEntropyFuncOptions;
  const auto whole = on_device(1e3 * at::randn({5, 12}, at::kDouble));
  const auto own = whole.chunk(ranks, 1)[rank];
  const auto target = on_device(at::tensor({0, 11, 3, 6, 3}, at::kLong));
  for (const auto& options : {Loss().ignore_index(3).label_smoothing(0.1),
                              Loss().reduction(torch::kSum), Loss().reduction(torch::kNone)}) {
    EXPECT_TRUE(close(vocab_parallel_cross_entropy(own, target, 12, options),
                      torch::nn::functional::cross_entropy(whole, target, options), 1e-9));
  }
  EXPECT_TRUE(refuses([&] { vocab_parallel_cross_entropy(own, target, 13); }, {"13 classes"}));
  if (ranks == 1 || !device().is_cpu()) return;
  EXPECT_TRUE(refuses([&] { vocab_parallel_cross_entropy(own, target + 1, 12); },
                      {"outside the vocabulary"}));
}

TEST_F(TensorParallel, RanksOfALayerGetOneBatchAndOneMaskAndCountOnceInMetrics) {
  ACCEL_REQUIRE_RANKS(2);
  restart(divided());
  torch::manual_seed(rank);
  const auto [model, loader] = accelerator->prepare(
      ColumnParallelLinear(2, 2), DataLoader(at::arange(7), {.batch_size = 2, .shuffle = true}));
  const auto masks = accelerator->gather(at::rand({1}));
  EXPECT_TRUE(close(masks[0], masks[1]));
  Weights seen;
  for (const auto& batch : loader) {
    const auto all = accelerator->gather(batch.exp2().sum()).view({-1, 2});
    EXPECT_TRUE(close(all.select(1, 0), all.select(1, 1)));
    seen.push_back(accelerator->gather_for_metrics(batch));
  }
  EXPECT_EQ(numbers_of(std::get<0>(at::cat(seen).sort())), count_to(7));
}

TEST_F(TensorParallel, RanksOfALayerCountOnceInASumAndMustGiveItTheSameInput) {
  ACCEL_REQUIRE_RANKS(2);
  restart(divided());
  EXPECT_EQ(accelerator->reduce(at::ones({})).item<double>(), ranks / 2.0);
  const auto own = on_device(at::full({1, 2}, (rank % 2) + 0.5));
  EXPECT_TRUE(refuses([&] { return accelerator->reduce(own); }, {"different values", "gather()"}));
  const auto model = accelerator->prepare(
      torch::nn::Sequential(ColumnParallelLinear(2, 4), RowParallelLinear(4, 2)));
  EXPECT_TRUE(refuses([&] { return model(own); },
                      {"ColumnParallelLinear was given different values", "data_rank()"}));
}

TEST_F(TensorParallel, MixedPrecisionStaysCloseAndAnOverflowInOneSliceSkipsAll) {
  for (const AmpLevel level : {AmpLevel::O1, AmpLevel::O2}) {
    restart(divided(
        {.mixed_precision = PrecisionType::FP16, .amp_level = level, .scaler = {.init_scale = 8}}));
    auto net = make_parallel_transformer();
    net->to(at::kFloat);
    Oracle oracle(make_sgd);
    const DividedJob job(make_sgd, net);
    EXPECT_TRUE(close(job.update(0).to(at::kDouble), oracle.update(0), 0.1));
    EXPECT_TRUE(job.has_weights_of(oracle.net, 1e-3));
    net->named_parameters()["2.up.bias"].register_hook(
        [&](const at::Tensor& gradient) { return rank == ranks - 1 ? gradient / 0 : gradient; });
    job.update(1);
    EXPECT_TRUE(job.optimizer.step_was_skipped());
    EXPECT_EQ(accelerator->scaler().get_scale(), 4);
  }
}

TEST_F(TensorParallel, WhatCannotBeDividedIsRefusedByName) {
  ACCEL_REQUIRE_RANKS(2);
  using torch::nn::Sequential;
  const auto is_refused = [&](const auto& net, Fragments fragments) {
    return refuses([&] { static_cast<void>(accelerator->prepare(net)); }, fragments);
  };
  EXPECT_TRUE(refuses([&] { restart({.tp_size = 3}); }, {"tp_size 3 does not divide"}));
  restart(divided());
  const auto uncut = accelerator->prepare(make_mlp());
  EXPECT_TRUE(refuses([&] { accelerator->backward(uncut(batch_at({}).data).sum()); },
                      {"tp_size is 2", "no prepared model has a layer to split"}));
  EXPECT_TRUE(is_refused(Sequential(RowParallelLinear(5, 4)), {"the 5 in_features of 0"}));
  EXPECT_TRUE(is_refused(ColumnParallelLinear(2, 4, ColumnParallelOptions{.parts = {3, 1}}),
                         {"part of 3 out_features"}));
  EXPECT_TRUE(is_refused(VocabParallelEmbedding(7, 2), {"the 7 rows", "vocab_parallel_embedding"}));
  const Sequential tied(ColumnParallelLinear(2, 2), torch::nn::Tanh());
  tied->ptr(1)->register_parameter("borrowed", tied->parameters()[0]);
  EXPECT_TRUE(is_refused(tied, {"1 shares a weight", "logits()"}));

  const RowParallelLinear row(4, 2);
  const auto model = accelerator->prepare(row);
  EXPECT_TRUE(refuses([&] { model(on_device(at::ones({1 + (rank % 2), 2}))); },
                      {"RowParallelLinear's forward", "the same batch"}));

  restart(divided({.sequence_parallel = true}));
  EXPECT_TRUE(is_refused(row, {"divided by an earlier prepare()"}));
  EXPECT_TRUE(is_refused(RowParallelLinear(2, 2), {"no accel::SplitSequence"}));
  const auto split = accelerator->prepare(Sequential(SplitSequence(), ColumnParallelLinear(2, 2)));
  EXPECT_TRUE(
      refuses([&] { split(on_device(at::ones({1, 3, 2}))); }, {"dim 1 of float32[1, 3, 2]"}));
}

}  // namespace
}  // namespace accel::tests
