#include "parallel/parallelism.hpp"

#include "support/training.hpp"

namespace accel::tests {
namespace {

using namespace torch::nn;

class DataParallel : public RankTest {
 protected:
  /// The gradient of the mean loss over all ranks' batches.
  void backward_alone(const Sequential& model, int64_t update) const {
    for (int other = 0; other < ranks; ++other) {
      (loss_of(model, batch_at({update, 0, other})) / ranks).backward();
    }
  }
};

Sequential normalised(uint64_t seed) {
  torch::manual_seed(seed);
  Sequential net(Linear(6, 3), BatchNorm1d(3));
  net->to(at::kDouble);
  return net;
}

TEST_F(DataParallel, StartsFromRankZerosBuffersAndAveragesThemWhenAWindowCloses) {
  restart({.gradient_accumulation_steps = 2});
  const auto net = make_mlp();
  const auto lowest = at::tensor({std::numeric_limits<float>::lowest(), -INFINITY, 0.1F, 0.F});
  const auto mixed = net.ptr()->register_buffer("mixed", lowest.clone());
  const auto codebook = net.ptr()->register_buffer("codebook", at::full({1}, rank + 1.0).expand(3));
  const auto count = net.ptr()->register_buffer("count", at::tensor(int64_t{rank}));
  const auto model = accelerator->prepare(net);
  EXPECT_TRUE(match({codebook, count}, {at::ones(3), at::tensor(int64_t{0})}));
  for (int64_t micro_batch = 0; micro_batch < 2; ++micro_batch) {
    codebook[0].add_(rank);
    mixed[3].fill_(2 * rank);
    count.add_(rank + 1);
    const auto scope = accelerator->accumulate();
    accelerator->backward(loss_of(net, batch_at({0, micro_batch, rank})));
  }
  EXPECT_TRUE(match({codebook, count, mixed[3]},
                    {at::full(3, ranks), at::tensor(int64_t{2}), at::full({}, ranks - 1)}, 1e-6));
  EXPECT_TRUE(mixed.slice(0, 0, 3).equal(lowest.slice(0, 0, 3)));
}

TEST_F(DataParallel, LeavesBuffersAloneOnRequest) {
  restart({.broadcast_buffers = false});
  const auto net = make_mlp();
  const auto own = net.ptr()->register_buffer("own", at::full({rank + 1}, rank + 0.5));
  const auto model = accelerator->prepare(net);
  accelerator->backward(loss_of(net, batch_at({.rank = rank})));
  EXPECT_TRUE(close(own, at::full({rank + 1}, rank + 0.5)));
}

TEST_F(DataParallel, CommunicatesNothingInForward) {
  const auto model = accelerator->prepare(make_mlp(rank));
  if (rank == 0) {
    const auto inputs = batch_at({}).data;
    EXPECT_TRUE(close(model(inputs), make_mlp()->forward(inputs)));
  }
  accelerator->wait_for_everyone();
}

TEST_F(DataParallel, NamesTheWeightThatDiffersBetweenRanks) {
  ACCEL_REQUIRE_RANKS(2);
  EXPECT_TRUE(refuses([&] { (void)accelerator->prepare(Linear(3, rank == 0 ? 4 : 5)); },
                      {"weight float32[4, 3]", "weight float32[5, 3]", "the same model"}));
}

TEST_F(DataParallel, PreparingTwiceChangesNothing) {
  const auto oracle = make_mlp();
  const auto net = make_mlp();
  const auto first = accelerator->prepare(net);
  const auto [second, third] = accelerator->prepare(net, first);
  EXPECT_EQ(accelerator->unwrap_model(third).ptr(), net.ptr());
  accelerator->backward(loss_of(net, batch_at({.rank = rank})));
  backward_alone(oracle, 0);
  EXPECT_TRUE(match(gradients_of(net->parameters()), gradients_of(oracle->parameters())));
}

TEST_F(DataParallel, ForgetsAModelWithItsLastHandle) {
  const auto net = make_mlp();
  const auto twin = make_mlp();
  (void)accelerator->prepare(net);
  accelerator->backward(loss_of(net, batch_at({.rank = rank})));
  loss_of(twin, batch_at({.rank = rank})).backward();
  EXPECT_TRUE(close(net->parameters()[0].grad(), twin->parameters()[0].grad()));
}

TEST_F(DataParallel, LeavesAGradientThatTheProgramKeptIntact) {
  const auto net = make_mlp();
  const auto model = accelerator->prepare(net);
  Weights kept;
  Weights copies;
  for (int64_t update = 0; update < 3; ++update) {
    model->zero_grad();
    accelerator->backward(loss_of(net, batch_at({update, 0, rank})));
    kept.push_back(net->parameters()[0].grad());
    copies.push_back(kept.back().clone());
  }
  EXPECT_TRUE(match(kept, copies, 0));
  accelerator.reset();
  EXPECT_TRUE(close(net->parameters()[0].grad(), copies.back(), 0));
}

TEST_F(DataParallel, StateDictIsACopyWithBuffers) {
  const auto net = normalised(rank);
  const auto state = accelerator->get_state_dict(accelerator->prepare(net));
  net->parameters()[0].detach().zero_();
  EXPECT_TRUE(close(state["0.weight"], normalised(0)->parameters()[0], 0));
  EXPECT_TRUE(state.contains("1.running_var"));
}

TEST_F(DataParallel, TrainsATorchScriptModule) {
  const auto scripted = [](uint64_t seed) {
    torch::manual_seed(seed);
    torch::jit::Module module("Net");
    module.register_parameter("weight", at::randn({6, 3}, at::kDouble).requires_grad_(), false);
    module.define("def forward(self, x):\n  return torch.tanh(x @ self.weight)\n");
    return module;
  };
  auto oracle = scripted(0);
  const auto module = scripted(rank);
  const Weights expected{oracle.attr("weight").toTensor()};
  const Weights actual{module.attr("weight").toTensor()};
  const auto oracle_sgd = make_sgd(expected);
  const auto sgd = make_sgd(actual);
  const auto [model, optimizer] = accelerator->prepare(module, *sgd);
  for (int64_t update = 0; update < 4; ++update) {
    for (int other = 0; other < ranks; ++other) {
      const auto output = oracle.forward({batch_at({update, 0, other}).data}).toTensor();
      (output.square().mean() / ranks).backward();
    }
    oracle_sgd->step();
    oracle_sgd->zero_grad();
    accelerator->backward(model(batch_at({update, 0, rank}).data).toTensor().square().mean());
    optimizer.step();
    optimizer.zero_grad();
  }
  EXPECT_TRUE(match(actual, expected));
}

TEST_F(DataParallel, StartsReductionsWhileBackwardRunsWhenItOverlaps) {
  ACCEL_REQUIRE_RANKS(2);
  const auto settings =
      detail::resolve_settings({.bucket_cap_mb = 1e-6, .overlap_communication = true}, {});
  detail::Parallelism parallel(detail::join_job(settings, {}, std::nullopt), settings);
  const auto net = make_mlp();
  const auto model = parallel.models.prepare(detail::tensors_of(*net));
  for (int64_t update = 0; update < 3; ++update) {
    net.ptr()->zero_grad();
    parallel.data.reduce_gradients([&] { loss_of(net, batch_at({update, 0, rank})).backward(); },
                                   1);
  }
  EXPECT_EQ(parallel.data.reducer().overlapped_buckets(), 2 * 6)
      << "all six, from the second step on";
  const auto oracle = make_mlp();
  backward_alone(oracle, 2);
  EXPECT_TRUE(match(gradients_of(net->parameters()), gradients_of(oracle->parameters())));
}

}  // namespace
}  // namespace accel::tests
