#include <torch/script.h>

#include "support/training.hpp"

namespace accel::tests {
namespace {

using namespace torch::nn;
using enum ShardingStrategy;
using SequentialModel = PreparedModel<Sequential>;

template <typename Norm>
Sequential make_net() {
  torch::manual_seed(0);
  Sequential net(Unflatten(1, std::vector<int64_t>{1, 2, 3}), Conv2d(1, 4, 2), Norm(4), Tanh(),
                 Conv2d(4, 3, 1), Norm(BatchNormOptions(3).affine(false).momentum(std::nullopt)),
                 Flatten(), Linear(6, 3));
  net->to(device(), at::kDouble);
  return net;
}

class SyncNorm : public RankTest {
 protected:
  // Trains on batches of `rows(place)` rows, whose losses count `weight(place)` times each.
  AssertionResult matches_whole_batch(const Sequential& net,
                                      const std::function<int64_t(Place)>& rows,
                                      const std::function<double(Place)>& weight) {
    auto oracle = make_net<BatchNorm2d>();
    const auto oracle_optimizer = make_sgd(oracle->parameters());
    const auto plain = make_sgd(net->parameters());
    const auto [model, optimizer] = accelerator->prepare(net, *plain);
    const int64_t window = accelerator->gradient_accumulation_steps();
    for (int64_t update = 0; update < 3; ++update) {
      double total = 0;
      for (int64_t micro_batch = 0; micro_batch < window; ++micro_batch) {
        Weights inputs;
        Weights targets;
        Weights counts;
        for (int other = 0; other < ranks; ++other) {
          const Place place{update, micro_batch, other};
          inputs.push_back(batch_at(place, rows(place)).data);
          targets.push_back(batch_at(place, rows(place)).target);
          counts.push_back(at::full({rows(place)}, weight(place), inputs.back().options()));
        }
        const auto errors = (oracle->forward(at::cat(inputs)) - at::cat(targets)).square().mean(1);
        (errors * at::cat(counts)).sum().backward();
        total += at::cat(counts).sum().template item<double>();

        const auto scope = accelerator->accumulate();
        const auto own = counts[rank].sum();
        const auto own_errors = (call(net, model, inputs[rank]) - targets[rank]).square().mean(1);
        accelerator->backward((own_errors * counts[rank]).sum() / own, own.template item<double>());
        optimizer.step();
        optimizer.zero_grad();
      }
      for (const auto& parameter : oracle->parameters()) parameter.grad().div_(total);
      oracle_optimizer->step();
      oracle_optimizer->zero_grad();
    }
    auto buffers = match(net->buffers(), oracle->buffers());
    return buffers ? match(weights_of(model), oracle->parameters()) : buffers;
  }

  Weights weights_of(const SequentialModel& model) {
    Weights weights = accelerator->get_state_dict(model).values();
    weights.resize(model->parameters().size());
    return weights;
  }

  std::function<at::Tensor(Sequential, const SequentialModel&, const at::Tensor&)> call =
      [](const Sequential& /*net*/, const SequentialModel& model, const at::Tensor& x) {
        return model(x);
      };
};

int64_t uneven_rows(Place place) { return 2 + place.rank + place.micro_batch; }
double alike(Place /*place*/) { return 1; }

TEST_F(SyncNorm, EqualsBatchNormOnTheWholeBatch) {
  restart({.broadcast_buffers = false});
  EXPECT_TRUE(matches_whole_batch(make_net<SyncBatchNorm>(), uneven_rows, alike));
}

at::Tensor standardised(const at::Tensor& x) {
  return at::batch_norm(x, {}, {}, {}, {}, true, 0, 1e-5, false);
}

// The first `count` ranks' batches as one.
at::Tensor rows_of(int count, int64_t update = 0) {
  Weights batches;
  for (int other = 0; other < count; ++other) batches.push_back(batch_at({update, 0, other}).data);
  return at::cat(batches);
}

TEST_F(SyncNorm, ComesToAnUnmodifiedModelUnlessSwitchedOff) {
  restart({.gradient_accumulation_steps = 3, .overlap_communication = true});
  EXPECT_TRUE(matches_whole_batch(make_net<BatchNorm2d>(), uneven_rows, alike));
  restart({.sync_batch_norm = false});
  EXPECT_EQ(matches_whole_batch(make_net<BatchNorm2d>(), uneven_rows, alike), ranks == 1);
}

TEST_F(SyncNorm, ComesToTheOriginalModuleAlsoWhenSharded) {
  call = [](Sequential net, const auto& /*model*/, const auto& x) { return net->forward(x); };
  for (const auto strategy : {NO_SHARD, FULL_SHARD}) {
    restart(sharded(strategy));
    EXPECT_TRUE(matches_whole_batch(make_net<BatchNorm2d>(), uneven_rows, alike));
  }
}

TEST_F(SyncNorm, IsRecomputedAlsoOnARankWhoseLossDoesNotCount) {
  ACCEL_REQUIRE_RANKS(2);
  call = [](const auto& /*net*/, const auto& model, const auto& x) { return checkpoint(model, x); };
  const auto some_unused = [](Place place) { return place.rank == 1 ? 0 : 1; };
  EXPECT_TRUE(matches_whole_batch(make_net<BatchNorm2d>(), uneven_rows, some_unused));
}

TEST_F(SyncNorm, CoversEveryKindOfCallAndNothingElse) {
  const auto own = batch_at({.rank = rank}).data;
  const auto pooled = standardised(rows_of(ranks)).chunk(ranks)[rank];
  BatchNorm1d bare(BatchNormOptions(6).affine(false).track_running_stats(false));
  EXPECT_TRUE(close(bare(own), standardised(own))) << "it is not prepared yet";
  const auto functional = accelerator->prepare(Sequential(Functional(standardised)));
  EXPECT_TRUE(close(functional(own), pooled));
  const auto instance = accelerator->prepare(InstanceNorm1d(4));
  EXPECT_TRUE(close(instance(own.unsqueeze(0))[0], standardised(own.t()).t()));
  const auto model = accelerator->prepare(bare);
  EXPECT_TRUE(close(bare(own), pooled));
  const c10::InferenceMode inference;
  EXPECT_TRUE(close(model(own), pooled));
  bare->eval();
  if (rank == 0) {
    EXPECT_TRUE(
        close(model(own), std::get<0>(at::native_batch_norm(own, {}, {}, {}, {}, true, 0, 1e-5))));
  }
}

TEST_F(SyncNorm, CoversEveryCallOfTorchScriptAndRoundsEachAlike) {
  torch::jit::Module script("Script");
  script.register_parameter("gain", on_device(at::ones({6}, at::kDouble)).requires_grad_(), false);
  script.define(
      "def forward(self, x):\n"
      "  y = torch.batch_norm(x, self.gain, None, None, None, True, 0.1, 1e-5, False)\n"
      "  return torch.tanh(y) * torch.sigmoid(y)\n");
  const auto own = batch_at({.rank = rank}).data;
  for (int warm_up = 0; warm_up < 3; ++warm_up) script.forward({own});
  const auto pooled = standardised(rows_of(ranks)).chunk(ranks)[rank];
  const auto model = accelerator->prepare(script);
  const auto gain = script.attr("gain").toTensor();
  at::Tensor first;
  for (int index = 0; index < 4; ++index) {
    const auto output = (index == 3 ? script.forward({own}) : model(own)).toTensor();
    EXPECT_TRUE(close(output, pooled.tanh() * pooled.sigmoid()));
    EXPECT_EQ(output.grad_fn()->name(), "MulBackward0") << "no operators were fused";
    accelerator->backward(output.sum());
    const auto gradient = std::exchange(gain.mutable_grad(), {}).clone();
    if (index == 0) first = gradient;
    EXPECT_TRUE(close(gradient, first, 0));
  }
}

TEST_F(SyncNorm, PoolsTheRanksThatStillHaveDataInAJoin) {
  for (const auto strategy : {NO_SHARD, FULL_SHARD}) {
    restart(sharded(strategy));
    const auto oracle = make_net<BatchNorm2d>();
    const auto oracle_optimizer = make_sgd(oracle->parameters());
    for (int update = 0; update < ranks; ++update) {
      Sequential(oracle)->forward(rows_of(ranks - update, update)).sin().mean().backward();
      oracle_optimizer->step();
      oracle_optimizer->zero_grad();
    }
    const auto net = make_net<BatchNorm2d>();
    const auto plain = make_sgd(net->parameters());
    const auto model = accelerator->prepare(net);
    const auto optimizer = accelerator->prepare(*plain);
    accelerator->join_uneven_inputs([&] {
      for (int update = 0; update < ranks - rank; ++update) {
        accelerator->backward(model(batch_at({update, 0, rank}).data).sin().mean());
        optimizer.step();
        optimizer.zero_grad();
      }
    });
    EXPECT_TRUE(match(weights_of(model), oracle->parameters()));
  }
}

TEST_F(SyncNorm, LetsOneRankDrawSamplesBetweenSteps) {
  BatchNorm1d norm(6);
  norm->to(at::kDouble);
  const auto model = accelerator->prepare(norm);
  const auto own = batch_at({.rank = rank}).data;
  const auto draw = [&] {
    const torch::NoGradGuard no_gradients;
    for (int index = 0; rank == 0 && index < 2; ++index)
      EXPECT_TRUE(close(model(own), standardised(own)));
  };
  draw();
  const auto output = model(own);
  EXPECT_TRUE(close(output, standardised(rows_of(ranks)).chunk(ranks)[rank]));
  accelerator->backward(output.sum());
  draw();
  accelerator->wait_for_everyone();
}

TEST_F(SyncNorm, StaysOnEachRankUnderLocalSgd) {
  const auto model = accelerator->prepare(BatchNorm1d(BatchNormOptions(6)));
  const auto own = float_batch_at({.rank = rank}).data;
  accelerator->local_sgd(2, [&] { EXPECT_TRUE(close(model(own), standardised(own), 1e-5)); });
}

TEST_F(SyncNorm, RefusesToPoolDifferentLayersOrSteps) {
  ACCEL_REQUIRE_RANKS(2);
  const ModuleList pair(BatchNorm1d(6), BatchNorm1d(6));
  const auto model = accelerator->prepare(pair);
  const auto run = [&](int layer) {
    return pair.ptr()->at<BatchNorm1dImpl>(layer).forward(float_batch_at({}).data).sum();
  };
  EXPECT_TRUE(refuses([&] { run(rank == 0 ? 0 : 1); }, {"0.weight", "1.weight", "eval()"}));
  const auto one_more_on_rank_zero = [&] {
    if (rank == 0) run(0);
    run(0);
    accelerator->wait_for_everyone();
  };
  EXPECT_TRUE(refuses(one_more_on_rank_zero, {"rank 0: BatchNorm's forward", "sync_batch_norm"}));
}

TEST_F(SyncNorm, CountsARankWhoseBatchIsEmptyOrWhoseLossIsNot) {
  ACCEL_REQUIRE_RANKS(2);
  restart({.gradient_accumulation_steps = 2});
  const auto some_empty = [](Place place) { return place.rank == place.micro_batch ? 0 : 3; };
  EXPECT_TRUE(matches_whole_batch(make_net<SyncBatchNorm>(), some_empty, alike));
  const auto some_unused = [](Place place) { return place.rank == place.micro_batch ? 0 : 1; };
  EXPECT_TRUE(matches_whole_batch(make_net<SyncBatchNorm>(), uneven_rows, some_unused));
}

TEST_F(SyncNorm, HasTheSecondDerivativeOfAGradientPenalty) {
  const auto penalty_gradient = [](const at::Tensor& x, const at::Tensor& y) {
    const auto slope = torch::autograd::grad({y.sin().sum()}, {x}, {}, true, true)[0];
    return torch::autograd::grad({slope.square().sum()}, {x})[0];
  };
  const auto whole = rows_of(ranks).requires_grad_();
  const auto own = batch_at({.rank = rank}).data.requires_grad_();
  const auto model = accelerator->prepare(Sequential(Functional(standardised)));
  EXPECT_TRUE(close(penalty_gradient(own, model(own)),
                    penalty_gradient(whole, standardised(whole)).chunk(ranks)[rank]));
}

TEST_F(SyncNorm, IsExactFarFromZeroAndKeepsALowPrecision) {
  const auto whole = (at::randn({ranks * 4L, 2}) + 1000).to(at::kDouble);
  const auto expected =
      at::batch_norm(whole, {}, {}, {}, {}, true, 0, 1e-5, false).chunk(ranks)[rank];
  SyncBatchNorm norm(2);
  EXPECT_TRUE(close(norm(whole.chunk(ranks)[rank].to(at::kFloat)), expected, 1e-3));
  EXPECT_EQ(norm(at::randn({4, 2}, at::kBFloat16)).scalar_type(), at::kBFloat16);
}

TEST_F(SyncNorm, EvaluatesOnOneRankAloneAndRefusesBadInputs) {
  ACCEL_REQUIRE_RANKS(2);
  SyncBatchNorm norm(2);
  norm->eval();
  if (rank == 0) {
    EXPECT_TRUE(close(norm(at::ones({1, 2})), at::ones({1, 2}), 1e-4));
  }
  norm->train();
  EXPECT_TRUE(refuses([&] { norm(at::ones({3, 5})); }, {"2 channels", "float32[3, 5]"}));
  EXPECT_TRUE(refuses([&] { norm(at::ones({rank == 0 ? 1 : 0, 2})); }, {"more than one value"}));
}

}  // namespace
}  // namespace accel::tests
