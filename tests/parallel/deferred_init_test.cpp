#include "support/memory.hpp"
#include "support/training.hpp"

namespace accel::tests {
namespace {

using namespace torch::nn;
using enum ShardingStrategy;
using DeferredInit = RankTest;

// Initialised in all the usual ways.
struct MixedImpl : Module {
  MixedImpl() {
    init::normal_(embedding->weight, 5, 0.1);
    embedding->weight.data()[0].zero_();
    register_parameter("head", embedding->weight);
    init::orthogonal_(rotation);
    to(at::kDouble);
  }

  at::Tensor forward(const at::Tensor& x) {
    return encoder((x.mm(embedding->weight.narrow(0, 0, 6)) + position[0]).unsqueeze(1),
                   mask.narrow(0, 0, 4).narrow(1, 0, 4))
        .matmul(rotation);
  }

  Embedding embedding = register_module("embedding", Embedding(100, 64));
  at::Tensor position = register_parameter("position", torch::randn({80, 64}) * 0.02);
  at::Tensor rotation = register_parameter("rotation", torch::empty({64, 64}));
  at::Tensor mask = register_buffer("mask", torch::full({80, 80}, -1e9).triu(1));
  TransformerEncoder encoder = register_module(
      "encoder", TransformerEncoder(TransformerEncoderOptions(
                     TransformerEncoderLayerOptions(64, 2).dim_feedforward(64).dropout(0), 2)));
};
TORCH_MODULE(Mixed);

Mixed make_deferred(uint64_t seed) {
  torch::manual_seed(seed);
  const auto scope = init_empty_weights();
  return {};
}

TEST_F(DeferredInit, AllocatesNothingAndNeedsNoAccelerator) {
  accelerator.reset();
  const auto scope = init_empty_weights();
  Linear huge(1 << 23, 1 << 23);
  huge->to(at::kHalf);
  EXPECT_EQ(huge->weight.numel(), int64_t{1} << 46);
  EXPECT_EQ(huge->weight.scalar_type(), at::kHalf);
  EXPECT_TRUE(huge->weight.requires_grad());
  EXPECT_THROW(huge->weight.data_ptr(), c10::Error);
}

TEST_F(DeferredInit, RunsTheInitialisersWhenValuesAreNeeded) {
  const auto weights = make_deferred(0)->named_parameters();
  EXPECT_NEAR(weights["position"].std().item<double>(), 0.02, 1e-3);
  EXPECT_NEAR(weights["head"][1].mean().item<double>(), 5, 0.1);
  EXPECT_EQ(weights["head"][0].abs().sum().item<double>(), 0);
  EXPECT_TRUE(close(weights["rotation"].mm(weights["rotation"].t()), at::eye(64), 1e-5));
  const auto& first = weights["encoder.layers.0.linear1.weight"];
  EXPECT_NEAR(first.abs().max().item<double>(), 0.125, 1e-3);
  EXPECT_TRUE(first.equal(weights["encoder.layers.1.linear1.weight"])) << "LibTorch clones layers";
  EXPECT_FALSE(first.equal(weights["encoder.layers.0.linear2.weight"]));
  EXPECT_FALSE(
      first.equal(make_deferred(1)->named_parameters()["encoder.layers.0.linear1.weight"]));
}

TEST_F(DeferredInit, GivesRankZerosValuesAndKeepsTiesUnderEveryStrategy) {
  for (const auto strategy : {NO_SHARD, SHARD_GRAD_OP, FULL_SHARD}) {
    restart(sharded(strategy));
    auto oracle = make_deferred(0);
    oracle->to(device());
    auto net = make_deferred(rank);
    const auto oracle_optimizer = make_sgd(oracle->parameters());
    const auto plain = make_sgd(net->parameters());
    const auto [model, optimizer] = accelerator->prepare(net, *plain);
    const auto inputs = batch_at({}).data;
    oracle(inputs).sin().mean().backward();
    oracle_optimizer->step();
    accelerator->backward(model(inputs).sin().mean());
    optimizer.step();
    const auto state = accelerator->get_state_dict(model);
    EXPECT_TRUE(state["head"].is_same(state["embedding.weight"]));
    Weights expected = oracle->parameters();
    expected.push_back(oracle->mask);
    EXPECT_TRUE(match(state.values(), expected));
  }
}

TEST_F(DeferredInit, NoRankEverGrowsByTheWholeWeights) {
  REQUIRE_PLAIN_MALLOC();
  ACCEL_REQUIRE_RANKS(4);
  restart({.sharding_strategy = FULL_SHARD, .cpu = true});
  const auto train = [&](int64_t layers) {
    Sequential net;
    {
      const auto scope = init_empty_weights();
      for (int64_t layer = 0; layer < layers; ++layer) net->push_back(Linear(1024, 1024));
    }
    torch::optim::SGD sgd(net->parameters(), 0.01);
    const auto [model, optimizer] = accelerator->prepare(net, sgd);
    for (int step = 0; step < 3; ++step) {
      accelerator->backward(model(at::ones({2, 1024})).sum());
      optimizer.step();
      optimizer.zero_grad();
    }
  };
  malloc_trim(0);
  // Resets the high-water mark.
  if (!(std::ofstream("/proc/self/clear_refs") << "5" << std::flush))
    GTEST_SKIP() << "needs clear_refs";
  const double start = status_bytes("VmRSS:");
  constexpr int64_t layers = 64;
  train(layers);
  const double growth = (status_bytes("VmHWM:") - start) / (layers * 4.0 * 1024 * 1025);
  EXPECT_LT(growth, 1);
  EXPECT_GT(growth, 0.4) << "a quarter of the weights and of the gradients";
  accelerator->print("grew by", growth, "of the weights");
}

}  // namespace
}  // namespace accel::tests
