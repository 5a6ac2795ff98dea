// Models of many kinds, under every way of reducing and sharding, against plain LibTorch in one
// process.
#include "support/pairs.hpp"
#include "support/training.hpp"

namespace accel::tests {
namespace {

using namespace torch::nn;
using enum ShardingStrategy;

struct Way {
  const char* name;
  Options options;
};
void PrintTo(const Way& way, std::ostream* stream) { *stream << way.name; }

constexpr double tiny_buckets = 1e-4;

class Parity : public RankTest, public ::testing::WithParamInterface<Way> {
 protected:
  void SetUp() override {
    if (!is_parameters_turn(4)) {
      ACCEL_REQUIRE_SLOW();
    }
    const Options& options = GetParam().options;
    if (device().is_cpu() && (options.offload_params || options.offload_optimizer))
      GTEST_SKIP() << "needs a GPU";
    restart(options);
  }
};

// Three layers, of which `uses` picks those that follow the first.
Recipe branching(const std::function<std::string(Place)>& uses) {
  return {.make_problem = [uses] {
    const ModuleList layers(Linear(6, 3), Linear(3, 3), Linear(3, 3));
    layers.ptr()->to(at::kDouble);
    return Problem{layers.ptr(), [layers, uses](const Batch& batch, Place place) {
                     auto hidden = batch.data;
                     for (const char layer : fmt::format("0{}", uses(place))) {
                       hidden = layers->ptr(layer - '0')->as<Linear>()->forward(hidden).tanh();
                     }
                     return at::mse_loss(hidden, batch.target);
                   }};
  }};
}

Recipe with_loss_per_rank(Recipe recipe) {
  recipe.has_loss_per_rank = true;
  return recipe;
}

Problem convolutions() {
  Sequential net(Conv2d(Conv2dOptions(1, 4, 3).padding(1)), GroupNorm(2, 4), Tanh(), BatchNorm2d(4),
                 Conv2d(Conv2dOptions(4, 3, {2, 3})), Flatten());
  net->to(at::kDouble);
  for (const auto& weight : net->parameters()) {
    if (weight.dim() == 4) weight.set_data(weight.contiguous(at::MemoryFormat::ChannelsLast));
  }
  return {net.ptr(), [net](const Batch& batch, Place) {
            return loss_of(net, {batch.data.view({-1, 1, 2, 3}), batch.target});
          }};
}

TEST_P(Parity, HoldsForAnMlp) { EXPECT_TRUE(trains_like_one_process({})); }

TEST_P(Parity, HoldsInFloat32) {
  EXPECT_TRUE(trains_like_one_process({.tolerance = 2e-5, .dtype = at::kFloat}));
}

TEST_P(Parity, HoldsForConvolutionsWithBatchNormAndChannelsLastWeights) {
  EXPECT_TRUE(trains_like_one_process({.make_problem = convolutions}));
}

TEST_P(Parity, HoldsForBatchNormWithEachRanksOwnStatistics) {
  Options options = GetParam().options;
  options.sync_batch_norm = false;
  restart(options);
  EXPECT_TRUE(trains_like_one_process(
      {.make_problem = convolutions, .optimizers = {make_sgd}, .has_loss_per_rank = true}));
}

TEST_P(Parity, HoldsForAnLstm) {
  EXPECT_TRUE(trains_like_one_process({.make_problem = [] {
    LSTM lstm(LSTMOptions(2, 3).num_layers(2));
    lstm->to(at::kDouble);
    return Problem{lstm.ptr(), [lstm](const Batch& batch, Place) mutable {
                     const auto steps = batch.data.view({-1, 3, 2}).transpose(0, 1);
                     const auto states = std::get<0>(lstm(steps));
                     return at::mse_loss(states[-1], batch.target);
                   }};
  }}));
}

TEST_P(Parity, HoldsForARecomputedTransformerEncoder) {
  const auto encoder = [] {
    const auto layer = TransformerEncoderLayerOptions(6, 2).dim_feedforward(7).dropout(0);
    TransformerEncoder net(TransformerEncoderOptions(layer, 2));
    net->to(at::kDouble);
    return Problem{net.ptr(), [net](const Batch& batch, Place place) mutable {
                     const auto inputs = at::stack({batch.data, batch.data.flip(1)});
                     const auto outputs = place.update == 1 ? checkpoint(net, inputs) : net(inputs);
                     return at::mse_loss(outputs.sum(0).narrow(1, 0, 3), batch.target);
                   }};
  };
  EXPECT_TRUE(trains_like_one_process({.make_problem = encoder, .updates = 3}));
}

TEST_P(Parity, HoldsForWeightsSmallerThanTheNumberOfRanks) {
  EXPECT_TRUE(trains_like_one_process({.make_problem = [] {
    Sequential net(Linear(6, 1), PReLU(), Linear(1, 3));
    net->to(at::kDouble);
    return Problem{net.ptr(), [net](const Batch& batch, Place) { return loss_of(net, batch); }};
  }}));
}

TEST_P(Parity, HoldsWithClippingAndALossScale) {
  Options options = GetParam().options;
  options.scaler = {.enabled = true, .growth_interval = 2};
  restart(options);
  for (const double order : {2.0, std::numeric_limits<double>::infinity()}) {
    EXPECT_TRUE(trains_like_one_process(
        {.optimizers = {make_sgd},
         .oracle_before_step = [&](const auto& all) { utils::clip_grad_norm_(all, 0.05, order); },
         .before_step = [&](const auto& all) { accelerator->clip_grad_norm_(all, 0.05, order); }}));
  }
}

TEST_P(Parity, HoldsWhenALayerRunsTwiceAndAnotherNever) {
  EXPECT_TRUE(trains_like_one_process(branching([](Place) { return "11"; })));
}

TEST_P(Parity, HoldsWhenALayerRunsOnOneRankOrInTheFirstMicroBatchOnly) {
  EXPECT_TRUE(trains_like_one_process(with_loss_per_rank(branching([&](Place place) {
    return std::string(place.rank == ranks - 1 ? "1" : "") + (place.micro_batch == 0 ? "2" : "");
  }))));
}

TEST_P(Parity, HoldsWhenRanksTakeOtherBranchesInEveryUpdate) {
  Recipe recipe = branching([](Place place) {
    constexpr std::array paths{"12", "12", "12", "", "21", "2", "121"};
    return paths.at(place.update < 3 ? 0 : (place.update * (place.rank + 1)) % paths.size());
  });
  recipe.updates = 12;
  EXPECT_TRUE(trains_like_one_process(with_loss_per_rank(recipe)));
}

TEST_P(Parity, HoldsForTiedWeights) {
  EXPECT_TRUE(trains_like_one_process({.make_problem = [] {
    const Linear shared(3, 3);
    Sequential net(Linear(6, 3), shared, Tanh(), shared);
    net->to(at::kDouble);
    return Problem{net.ptr(), [net](const Batch& batch, Place) { return loss_of(net, batch); }};
  }}));
}

TEST_P(Parity, HoldsForAWeightThatIsFrozenAndLaterThawed) {
  EXPECT_TRUE(trains_like_one_process({.make_problem = [] {
    const Problem mlp = mlp_problem();
    const auto weight = mlp.module->parameters()[0].requires_grad_(false);
    return Problem{mlp.module, [mlp, weight](const Batch& batch, Place place) {
                     weight.requires_grad_(place.update >= 3);
                     return mlp.loss(batch, place);
                   }};
  }}));
}

TEST_P(Parity, HoldsWithAGradientPenalty) {
  EXPECT_TRUE(trains_like_one_process(with_loss_per_rank({.make_problem = [] {
    const Problem mlp = mlp_problem();
    return Problem{mlp.module, [mlp](const Batch& batch, Place place) {
                     const auto loss = mlp.loss(batch, place);
                     const auto slopes = torch::autograd::grad({loss}, mlp.module->parameters(), {},
                                                               true, /*create_graph=*/true);
                     return loss + slopes[0].square().sum();
                   }};
  }})));
}

TEST_P(Parity, HoldsForSparseGradients) {
  if (device().is_privateuseone()) GTEST_SKIP() << "the simulated GPU has no sparse tensors";
  const auto plain_sgd = [](const Weights& weights) {
    return std::make_unique<torch::optim::SGD>(weights, 0.1);
  };
  const auto lookup = [] {
    const Embedding table(EmbeddingOptions(9, 3).sparse(true));
    table.ptr()->to(at::kDouble);
    return Problem{table.ptr(), [table](const Batch& batch, Place) {
                     return at::mse_loss(table.ptr()->forward(batch.data.argmax(1)), batch.target);
                   }};
  };
  EXPECT_TRUE(trains_like_one_process({.make_problem = lookup, .optimizers = {plain_sgd}}));
}

INSTANTIATE_TEST_SUITE_P(
    , Parity,
    ::testing::Values(
        Way{"Default", {}},
        Way{"ManyBucketsAccumulating",
            {.gradient_accumulation_steps = 3, .bucket_cap_mb = tiny_buckets}},
        Way{"Mpi", {.gradient_accumulation_steps = 2, .transport = Transport::Mpi}},
        Way{"Overlapped", {.bucket_cap_mb = tiny_buckets, .overlap_communication = true}},
        Way{"OverlappedMpiAccumulating",
            {.gradient_accumulation_steps = 2,
             .bucket_cap_mb = tiny_buckets,
             .overlap_communication = true,
             .transport = Transport::Mpi}},
        Way{"Zero1", sharded(SHARD_OPTIMIZER, {.gradient_accumulation_steps = 2})},
        Way{"Zero2OverlappedMpi", sharded(SHARD_GRAD_OP, {.gradient_accumulation_steps = 2,
                                                          .bucket_cap_mb = tiny_buckets,
                                                          .overlap_communication = true,
                                                          .transport = Transport::Mpi})},
        Way{"Zero3",
            sharded(FULL_SHARD, {.gradient_accumulation_steps = 2, .bucket_cap_mb = tiny_buckets})},
        Way{"Zero3AutomaticMpi", {.transport = Transport::Mpi, .sharding_strategy = FULL_SHARD}},
        Way{"Zero3OverlappedMpi", sharded(FULL_SHARD, {.gradient_accumulation_steps = 2,
                                                       .bucket_cap_mb = tiny_buckets,
                                                       .overlap_communication = true,
                                                       .transport = Transport::Mpi})},
        Way{"HybridPrefetching",
            sharded(HYBRID_SHARD, {.gradient_accumulation_steps = 2,
                                   .backward_prefetch = BackwardPrefetch::BACKWARD_POST,
                                   .forward_prefetch = true})},
        Way{"HybridZero2", sharded(HYBRID_SHARD_ZERO2)},
        Way{"Zero2Offloaded", sharded(SHARD_GRAD_OP, {.offload_optimizer = true})},
        Way{"HybridOffloaded",
            sharded(HYBRID_SHARD, {.gradient_accumulation_steps = 2, .offload_params = true})}),
    [](const auto& way) { return way.param.name; });

}  // namespace
}  // namespace accel::tests
