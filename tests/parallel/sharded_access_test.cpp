// Touching sharded weights: it works or throws, and no write is lost.
#include <torch/script.h>

#include <thread>

#include "support/training.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::tests {
namespace {

using Model = PreparedModel<torch::nn::Sequential>;
using enum ShardingStrategy;

// Shards in shared memory are mapped, and others copied.
class ShardedAccess : public RankTest, public ::testing::WithParamInterface<Transport> {
 protected:
  void SetUp() override {
    ACCEL_REQUIRE_RANKS(2);
    use(sharded(FULL_SHARD));
  }

  void use(Options options) {
    options.transport = GetParam();
    model.reset();
    errors_of([&] { restart(options); });
    net = make_float_mlp();
    oracle = make_float_mlp();
    model = std::make_unique<Model>(accelerator->prepare(net));
    weight = net->parameters()[0];
    expected = oracle->parameters()[0].detach();
  }

  AssertionResult holds_expected() {
    return match(accelerator->get_state_dict(*model).values(), oracle->parameters(), 0);
  }

  torch::nn::Sequential net, oracle;
  std::unique_ptr<Model> model;
  at::Tensor weight, expected;
  at::Tensor inputs = float_batch_at({}).data;
};

AssertionResult throws_with(const std::function<void()>& work, Fragments fragments) {
  try {
    work();
  } catch (const std::exception& error) {
    return contains(error.what(), fragments);
  }
  return ::testing::AssertionFailure() << "nothing was thrown";
}

TEST_P(ShardedAccess, ReadsThroughOperationsWork) {
  EXPECT_EQ(accelerator->distributed_type(), DistributedType::FSDP);
  EXPECT_EQ(weight.sizes(), expected.sizes());
  EXPECT_TRUE(weight.equal(expected));
  EXPECT_EQ(weight.data().t()[1][30].item<float>(), expected[30][1].item<float>());
  EXPECT_EQ(c10::str(weight.detach().clone()), c10::str(expected));
  EXPECT_TRUE(close(torch::nn::utils::parameters_to_vector(net->parameters()),
                    torch::nn::utils::parameters_to_vector(oracle->parameters()), 0));
  const c10::InferenceMode inference;
  EXPECT_TRUE(close(net->forward(inputs), oracle->forward(inputs), 0));
}

TEST_P(ShardedAccess, OneRankCanEvaluateWhileTheOthersWait) {
  use(sharded(HYBRID_SHARD));
  if (rank == 0) {
    EXPECT_TRUE(close((*model)(inputs), oracle->forward(inputs), 0));
  }
  accelerator->wait_for_everyone();
}

TEST_P(ShardedAccess, RawAccessThrowsAndNamesTheWeight) {
  net->forward(inputs);
  const auto last = net->parameters().back();
  EXPECT_TRUE(throws_with([&] { return last.data_ptr<float>(); }, {"4.bias is sharded"}));
  std::ostringstream file;
  EXPECT_TRUE(throws_with([&] { torch::save(net, file); }, {"0.weight", "summon_full_params"}));
}

TEST_P(ShardedAccess, WritesThatAllRanksMakeAreKept) {
  const torch::NoGradGuard no_gradients;
  for (const at::Tensor& tensor : {weight, expected}) {
    tensor.mul_(2);
    tensor.data()[20].fill_(1);
    at::_foreach_add_({tensor, tensor}, 0.5);
    set_seed(3);
    tensor.select(1, 2).normal_();
  }
  EXPECT_TRUE(holds_expected());
  EXPECT_TRUE(close(net->forward(inputs), oracle->forward(inputs), 0));
}

TEST_P(ShardedAccess, LoadingKeepsFullPrecision) {
  if (device().is_privateuseone()) GTEST_SKIP() << "torch::load does not know the simulated GPU";
  use(sharded(FULL_SHARD, {.mixed_precision = PrecisionType::BF16}));
  for (const auto& parameter : oracle->parameters()) parameter.data().div_(3);
  std::stringstream file;
  torch::save(oracle, file);
  torch::load(net, file);
  EXPECT_TRUE(holds_expected());
  weight.data().copy_(expected.div_(3));
  weight.data()[0].zero_();
  expected[0].zero_();
  EXPECT_TRUE(holds_expected());
}

TEST_P(ShardedAccess, WritesThatWouldBeMixedOrLostAreRefused) {
  const torch::NoGradGuard no_gradients;
  EXPECT_TRUE(refuses([&] { weight.add_(rank); }, {"sharded weight 0.weight", "summon_full"}));
  const auto write_alone = [&] {
    if (rank == 0) weight.zero_();
    accelerator->wait_for_everyone();
  };
  EXPECT_TRUE(refuses(write_alone, {"rank 0: a write to the sharded weight 0.weight"}));
  EXPECT_TRUE(refuses([&] { weight.set_(at::ones({2})); }, {"0.weight", "copy_()"}));
  EXPECT_TRUE(weight.equal(expected));
  EXPECT_TRUE(holds_expected());

  net->to(at::kDouble);
  EXPECT_TRUE(refuses([&] { accelerator->backward(weight.sum()); },
                      {".weight has been given data of another shape, dtype"}));
}

TEST_P(ShardedAccess, AViewFromBeforeShardingDoesNotGoStale) {
  const torch::nn::Linear layer(3, 3);
  const auto view = layer->weight.t();
  const auto handle = accelerator->prepare(layer);
  EXPECT_TRUE(throws_with([&] { view.sum(); }, {"shared the memory of weight"}));
}

TEST_P(ShardedAccess, GradientsAndOptimizerStateRefuseRawAccess) {
  for (const auto strategy : {SHARD_OPTIMIZER, FULL_SHARD}) {
    use(sharded(strategy));
    torch::optim::SGD sgd(net->parameters(), torch::optim::SGDOptions(0.1).momentum(0.5));
    const auto optimizer = accelerator->prepare(sgd);
    accelerator->backward((*model)(inputs).sum());
    EXPECT_TRUE(throws_with([&] { return weight.grad().data_ptr(); },
                            {"the gradient of 0.weight is sharded"}));
    optimizer.step();
    std::ostringstream file;
    EXPECT_TRUE(refuses([&] { torch::save(sgd, file); }, {"only one rank's part"}));
  }
}

TEST_P(ShardedAccess, SummoningSpreadsOneRanksEditsUnderEveryStrategy) {
  for (const auto strategy : {NO_SHARD, SHARD_GRAD_OP, FULL_SHARD, HYBRID_SHARD}) {
    for (const bool lowers : {false, true}) {
      use(sharded(strategy, {.mixed_precision = lowers ? PrecisionType::BF16 : PrecisionType::NO,
                             .amp_level = lowers ? AmpLevel::O2 : AmpLevel::O1}));
      weight.sum();  // Leaves a gathered copy, which must not outlive the edit.
      accelerator->summon_full_params(*model, [&] {
        EXPECT_NE(weight.data_ptr<float>(), nullptr);
        EXPECT_TRUE(weight.equal(expected));
        std::ostringstream file;
        if (rank == 0 && !device().is_privateuseone()) torch::save(net, file);
        if (rank == ranks - 1) detail::place_in(weight, weight)[0][0] = 0.1F;  // As by a pointer.
        if (rank == 0) net->parameters()[1].set_data(on_device(at::ones({37})));
      });
      expected[0][0] = 0.1F;
      oracle->parameters()[1].data().fill_(1);
      EXPECT_TRUE(holds_expected());
      EXPECT_TRUE(weight.equal(expected));
      const auto output = (*model)(inputs);
      const auto scope = accelerator->autocast();
      EXPECT_TRUE(close(output, oracle->forward(inputs), 0));
    }
  }
}

TEST_P(ShardedAccess, SummoningRefusesConflictsTrainingAndLateViews) {
  at::Tensor view;
  const auto conflict = [&] { view = weight.data().fill_(rank); };
  EXPECT_TRUE(refuses([&] { accelerator->summon_full_params(*model, conflict); },
                      {"changed 0.weight in different ways"}));
  expected.zero_();
  EXPECT_TRUE(throws_with([&] { view.add_(1); }, {"0.weight was valid only inside"}));
  const auto train = [&] { accelerator->backward(weight.sum()); };
  EXPECT_TRUE(refuses([&] { accelerator->summon_full_params(*model, train); }, {"Train outside"}));
  EXPECT_TRUE(holds_expected());
}

TEST_P(ShardedAccess, TwoModelsCanBeWholeAtOnceAndKeepTheirGradients) {
  const auto other = make_float_mlp();
  const auto handle = accelerator->prepare(other);
  accelerator->backward((*model)(inputs).sum());
  oracle->forward(inputs).sum().backward();
  const auto blend = [&] {
    weight.data().add_(other->parameters()[0].data());
    EXPECT_TRUE(close(weight.grad(), oracle->parameters()[0].grad(), 1e-5));
  };
  accelerator->summon_full_params(*model, [&] { accelerator->summon_full_params(handle, blend); },
                                  {.with_grads = true});
  expected.mul_(2);
  EXPECT_TRUE(holds_expected());
  EXPECT_NEAR(accelerator->clip_grad_norm_(net->parameters(), 1e9).item<double>(),
              torch::nn::utils::clip_grad_norm_(oracle->parameters(), 1e9), 1e-3);
}

TEST_P(ShardedAccess, OneRankCanEvaluateWhileTheOthersWaitOutsideAccelOnOneHost) {
  if (GetParam() != Transport::Auto || !device().is_cpu()) GTEST_SKIP() << "needs shared memory";
  use(sharded(FULL_SHARD,
              {.timeout = std::chrono::seconds(30), .mixed_precision = PrecisionType::BF16}));
  const detail::TemporaryFolder own;
  const auto signal =
      std::filesystem::path(accelerator->gather_object(std::vector{own.path().string()})[0]) /
      "done";
  if (rank == 0) {
    EXPECT_TRUE(close((*model)(inputs), oracle->forward(inputs), 0.05));
    EXPECT_TRUE(weight.equal(expected));
    std::filesystem::create_directory(signal);
  }
  while (!std::filesystem::exists(signal))
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  accelerator->wait_for_everyone();
}

TEST_P(ShardedAccess, AWriteBesideAnotherWeightReachesTheNextForward) {
  use(sharded(FULL_SHARD, {.mixed_precision = PrecisionType::BF16}));
  const torch::NoGradGuard no_gradients;
  weight.add_(net->parameters()[1].unsqueeze(1));
  expected.add_(oracle->parameters()[1].unsqueeze(1));
  const auto scope = accelerator->autocast();
  EXPECT_TRUE(close(net->forward(inputs), oracle->forward(inputs), 0));
}

TEST_P(ShardedAccess, TorchScriptClassesCanBeUnits) {
  using Names = std::vector<std::string>;
  const auto make_script = [] {
    torch::jit::Module block("__torch__.layers.___torch_mangle_2.Block");
    block.register_parameter("weight", torch::ones({4}, at::requires_grad()), false);
    torch::jit::Module script("__torch__.Net");
    script.register_module("block", block);
    return script;
  };
  restart({.sharding_strategy = FULL_SHARD, .transformer_layer_cls_to_wrap = Names{"Blok"}});
  EXPECT_TRUE(refuses([&] { return accelerator->prepare(make_script()); }, {"are: Block, Net"}));
  restart({.sharding_strategy = FULL_SHARD, .transformer_layer_cls_to_wrap = Names{"Block"}});
  const auto handle = accelerator->prepare(make_script());
  EXPECT_TRUE(close(accelerator->get_state_dict(handle)["block.weight"], at::ones({4}), 0));
}

TEST_P(ShardedAccess, WeightsOutliveTheirHandleButNotTheAccelerator) {
  model.reset();
  EXPECT_TRUE(close(net->forward(inputs), oracle->forward(inputs), 0));
  model = std::make_unique<Model>(accelerator->prepare(net));
  EXPECT_TRUE(holds_expected());
  accelerator.reset();
  EXPECT_TRUE(refuses([&] { weight.sum(); }, {"0.weight", "get_state_dict() before"}));
}

TEST_P(ShardedAccess, TorchScriptGathersToo) {
  torch::jit::Module script("Script");
  const auto matrix = expected.clone().requires_grad_();
  script.register_parameter("weight", matrix, false);
  script.define("def forward(self, x):\n  return torch.tanh(x @ self.weight.t()).sum()\n");
  torch::optim::SGD sgd({matrix}, 0.1);
  const auto [handle, optimizer] = accelerator->prepare(script, sgd);
  for (int step = 0; step < 4; ++step) {
    accelerator->backward(handle(inputs).toTensor());
    optimizer.step();
    optimizer.zero_grad();
    expected = expected - 0.1 * (1 - inputs.mm(expected.t()).tanh().square()).t().mm(inputs);
  }
  EXPECT_TRUE(close(accelerator->get_state_dict(handle)["weight"], expected, 1e-5));
  EXPECT_TRUE(throws_with([&] { return matrix.data_ptr(); }, {"is sharded"}));
}

INSTANTIATE_TEST_SUITE_P(, ShardedAccess, ::testing::Values(Transport::Auto, Transport::Mpi));

}  // namespace
}  // namespace accel::tests
