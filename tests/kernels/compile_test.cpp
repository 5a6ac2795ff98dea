// The option `compile` together with the others, against plain LibTorch in float64.
#include "support/divided.hpp"
#include "torch_internals/autograd.hpp"

namespace accel::tests {
namespace {

using enum ShardingStrategy;

// Its table is used three times, and one matrix twice.
struct TiedNetImpl : torch::nn::Module {
  explicit TiedNetImpl(bool is_marked) : marks_region(is_marked) {}

  at::Tensor forward(const at::Tensor& tokens) {
    const auto block = [this](const at::Tensor& x) { return x + mix(mix(norm(x)).tanh_()); };
    const at::Tensor x = table(tokens) + table(tokens.flip(1));
    return at::linear(out((marks_region ? checkpoint(block, x) : block(x)).flatten(0, 1)),
                      table->weight);
  }

  bool marks_region;
  torch::nn::Embedding table = register_module("table", torch::nn::Embedding(tiny_vocabulary, 8));
  torch::nn::LayerNorm norm =
      register_module("norm", torch::nn::LayerNorm(std::vector<int64_t>{8}));
  torch::nn::Linear mix = register_module("mix", torch::nn::Linear(8, 8));
  torch::nn::Linear out = register_module("out", torch::nn::Linear(8, 8));
};
TORCH_MODULE(TiedNet);

class Compiling : public RankTest {
 protected:
  static at::Tensor token_loss(const at::Tensor& logits, const at::Tensor& targets) {
    return at::cross_entropy_loss(logits, targets.flatten());
  }

  // Ranks have unequal numbers of targets.
  [[nodiscard]] Batch rows_for(int64_t index, bool is_own) const {
    const Batch all = tokens_at(index);
    return is_own ? Batch(all.data.chunk(ranks)[rank], all.target.chunk(ranks)[rank]) : all;
  }

  void expect_like_plain(Options options, double tolerance = 1e-5, bool recomputes = false) {
    options.compile = true;
    const int64_t window = options.gradient_accumulation_steps.value_or(1);
    restart(options);
    torch::manual_seed(0);
    TiedNet oracle(false);
    oracle->to(at::kDouble);
    torch::optim::SGD plain(oracle->parameters(), 0.03);
    torch::manual_seed(0);
    const TiedNet net(recomputes);
    torch::optim::SGD sgd(net->parameters(), 0.03);
    const auto [model, optimizer] = accelerator->prepare(net, sgd);
    for (int64_t update = 0; update < 5; ++update) {
      std::vector<at::Tensor> tokens;
      std::vector<at::Tensor> targets;
      for (int64_t index = update * window; index < (update + 1) * window; ++index) {
        const auto scope = accelerator->accumulate();
        const Batch own = rows_for(index, true);
        const at::Tensor loss = token_loss(model(own.data), own.target);
        EXPECT_TRUE(detail::has_node(loss, "FusedKernelNode"));
        accelerator->backward(loss);
        optimizer.step();
        optimizer.zero_grad();
        tokens.push_back(tokens_at(index).data);
        targets.push_back(tokens_at(index).target);
      }
      token_loss(oracle(at::cat(tokens)), at::cat(targets)).backward();
      plain.step();
      plain.zero_grad();
    }
    const auto state = accelerator->get_state_dict(model);
    for (const auto& weight : oracle->named_parameters())
      EXPECT_TRUE(close(state[weight.key()], *weight, tolerance)) << weight.key();
  }
};

TEST_F(Compiling, MatchesOneProcessUnderEveryStrategy) {
  for (const auto strategy : {NO_SHARD, SHARD_OPTIMIZER, SHARD_GRAD_OP, FULL_SHARD, HYBRID_SHARD}) {
    expect_like_plain(sharded(strategy));
    expect_like_plain(sharded(strategy, {.gradient_accumulation_steps = 2}), 1e-5,
                      /*recomputes=*/true);
    expect_like_plain(sharded(strategy, {.overlap_communication = true}));
  }
}

TEST_F(Compiling, StaysNearFloat32UnderMixedPrecision) {
  for (const auto level : {AmpLevel::O1, AmpLevel::O2}) {
    for (const auto strategy : {NO_SHARD, FULL_SHARD})
      expect_like_plain(
          sharded(strategy, {.mixed_precision = PrecisionType::BF16, .amp_level = level}), 0.01);
  }
}

TEST_F(Compiling, CombinesWithTensorAndPipelineParallelism) {
  if (ranks % 2 != 0) GTEST_SKIP() << "needs an even number of ranks";
  for (const Options& options :
       {Options{.tp_size = 2, .compile = true}, Options{.pp_size = 2, .compile = true}}) {
    restart(options);
    auto net = make_parallel_transformer(/*recomputes=*/true);
    net->to(at::kFloat);
    const DividedJob job(make_sgd, net);
    Oracle oracle(make_sgd);
    for (int64_t index = 0; index < 3; ++index)
      EXPECT_TRUE(close(job.update(index), oracle.update(index), 1e-4));
    EXPECT_TRUE(job.has_weights_of(oracle.net, 1e-5));
  }
}

TEST_F(Compiling, ComputesGradientsInTheirBucketsAndLeavesKeptOnesAlone) {
  if (ranks == 1) GTEST_SKIP() << "one rank has no buckets";
  restart({.compile = true});
  const torch::nn::Linear net(6, 3);
  torch::optim::SGD sgd(net->parameters(), 0.1);
  const auto [model, optimizer] = accelerator->prepare(net, sgd);
  const void* computed_at = nullptr;
  at::Tensor kept;
  at::Tensor copy;
  bool keeps = false;
  net->weight.register_hook([&](const at::Tensor& gradient) {
    computed_at = gradient.const_data_ptr();
    if (keeps) std::tie(kept, copy) = std::pair(gradient, gradient.clone());
  });
  for (int64_t step = 0; step < 5; ++step) {
    keeps = step == 2;
    accelerator->backward(model(float_batch_at({step, 0, rank}).data).square().mean());
    EXPECT_EQ(computed_at == net->weight.grad().const_data_ptr(), step > 0);
    optimizer.step();
    optimizer.zero_grad();
  }
  EXPECT_TRUE(close(kept, copy, 0));
}

TEST_F(Compiling, UpdatesBatchStatisticsOnceInARecomputedRegion) {
  restart(sharded(FULL_SHARD, {.sync_batch_norm = false, .compile = true}));
  const torch::nn::BatchNorm1d net(6);
  torch::nn::BatchNorm1d oracle(6);
  const auto model = accelerator->prepare(net);
  const at::Tensor x = float_batch_at({0, 0, 0}).data;
  const at::Tensor result = checkpoint([&](const at::Tensor& given) { return model(given); }, x);
  EXPECT_TRUE(detail::has_node(result, "FusedKernelNode"));
  accelerator->backward(result.sin().sum());
  EXPECT_TRUE(close(result, oracle(x), 1e-5));
  EXPECT_TRUE(close(net->running_var, oracle->running_var, 1e-6));
}

TEST_F(Compiling, SaysOnceThatItLeavesOtherDtypesAsTheyAre) {
  restart({.compile = true});
  const std::string errors = errors_of([&] { EXPECT_TRUE(trains_like_one_process({})); });
  EXPECT_EQ(errors.find("only for float32") != std::string::npos, rank == 0);
  EXPECT_EQ(errors.find("only for float32"), errors.rfind("only for float32"));
}

}  // namespace
}  // namespace accel::tests
