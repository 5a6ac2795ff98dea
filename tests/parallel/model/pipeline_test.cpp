#include "support/divided.hpp"

namespace accel::tests {
namespace {

class Pipelines : public DividedTest {
 protected:
  // Of four ranks, two form each pipeline.
  [[nodiscard]] Options staged(Options options = {}) const {
    options.pp_size = ranks == 4 ? 2 : ranks;
    return options;
  }
};

// Passes on a mask and an undefined tensor beside the activations.
struct MaskedLayer : torch::nn::Module {
  Weights forward(Weights x) {
    x[0] = linear(x[0].requires_grad() ? x[0].relu_() : x[0]) * x[1];
    x.resize(3);
    return x;
  }
  torch::nn::Linear linear = register_module("linear", torch::nn::Linear(6, 6));
};

struct CountingEnd : torch::nn::Module {
  at::Tensor forward(const Weights& x) {
    calls += 1;
    return x[0].narrow(1, 0, 3);
  }
  at::Tensor calls = register_buffer("calls", at::zeros({}));
};

TEST_F(Pipelines, EachScheduleTrainsLikeOneProcess) {
  using enum PipelineSchedule;
  EXPECT_TRUE(trains_like_one_process(
      {.pp_size = ranks, .pipeline_schedule = FThenB, .num_micro_batches = 5}));
  EXPECT_TRUE(trains_like_one_process(
      {.pp_size = ranks, .pipeline_schedule = Eager1F1B, .num_micro_batches = 5}));
  EXPECT_TRUE(trains_like_one_process({.pp_size = ranks, .num_micro_batches = 99}));
  EXPECT_TRUE(trains_like_one_process(staged({.vpp_size = 2, .num_micro_batches = 5})));
}

TEST_F(Pipelines, SoDoAccumulationRecomputationAndOtherTransports) {
  EXPECT_TRUE(trains_like_one_process(staged({.gradient_accumulation_steps = 2, .debug = true}),
                                      /*recomputes=*/true));
  EXPECT_TRUE(trains_like_one_process(
      staged({.overlap_communication = true, .transport = Transport::Mpi})));
}

TEST_F(Pipelines, SoDoesEveryShardingStrategyBesideIt) {
  ACCEL_REQUIRE_RANKS(4);
  using enum ShardingStrategy;
  for (const auto strategy : {SHARD_OPTIMIZER, SHARD_GRAD_OP, FULL_SHARD}) {
    EXPECT_TRUE(trains_like_one_process(staged({.gradient_accumulation_steps = 2,
                                                .sharding_strategy = strategy,
                                                .min_num_params = 1,
                                                .num_micro_batches = 6})));
  }
}

TEST_F(Pipelines, CheckpointsMoveToAndFromOneProcess) {
  EXPECT_TRUE(exchanges_checkpoints(staged()));
  EXPECT_TRUE(exchanges_checkpoints(staged({.pipeline_schedule = PipelineSchedule::FThenB})));
  EXPECT_TRUE(exchanges_checkpoints(staged({.vpp_size = 2})));
}

TEST_F(Pipelines, AllStagesGetTheLossAndEvaluationLeavesNoGradient) {
  restart({.pp_size = ranks, .num_micro_batches = 3});
  DividedJob job;
  const Batch batch = tokens_at(0);
  const auto expected =
      plain_token_loss(make_plain_transformer()->forward(batch.data), batch.target);
  {
    const torch::NoGradGuard no_grad;
    EXPECT_TRUE(close(job.backward(0), expected));
  }
  EXPECT_EQ(accelerator->clip_grad_norm_(job.net->parameters(), 1).item<double>(), 0);
  EXPECT_TRUE(close(job.backward(0), expected));
}

TEST_F(Pipelines, ListedStagesPassSeveralTensorsAndShareATensorOfNoModel) {
  restart({.pp_size = ranks, .num_micro_batches = 3});
  const auto build = [&] {
    torch::manual_seed(0);
    Pipeline net;
    for (int stage = 1; stage < ranks; ++stage) net->add_stage(MaskedLayer());
    net->add_stage(MaskedLayer(), MaskedLayer(), CountingEnd());
    net->to(device(), at::kDouble);
    Weights weights = net->parameters();
    weights.push_back(on_device(at::full({}, 2.0, at::kDouble)).requires_grad_());
    weights[0].requires_grad_(false);
    return std::tuple(net, weights, make_sgd(weights));
  };
  auto [plain, expected, plain_sgd] = build();
  const auto [net, weights, sgd] = build();
  const auto [model, optimizer] = accelerator->prepare(net, *sgd);
  const at::Tensor scale = weights.back();
  const Batch rows = batch_at({}, 7);
  const torch::data::Example<Weights, at::Tensor> batch({rows.data, rows.data > -1}, rows.target);
  for (int update = 0; update < 2; ++update) {
    plain_sgd->zero_grad();
    at::mse_loss(plain->forward(batch.data) * expected.back(), batch.target).backward();
    plain_sgd->step();
    optimizer.zero_grad();
    accelerator->pipeline_step(model, batch,
                               [&](const at::Tensor& output, const at::Tensor& target) {
                                 return at::mse_loss(output * scale, target);
                               });
    optimizer.step();
  }
  Weights state = accelerator->get_state_dict(model).values();
  EXPECT_EQ(state.back().item<double>(), 6) << "the buffer of the last stage";
  state.back() = weights.back();
  for (size_t index = 0; index < state.size(); ++index)
    EXPECT_TRUE(close(state[index], expected[index]));
}

TEST_F(Pipelines, MixedPrecisionStaysCloseAndAnOverflowOnOneStageSkipsAll) {
  restart(staged({.mixed_precision = PrecisionType::FP16, .scaler = {.init_scale = 8}}));
  auto net = make_parallel_transformer();
  net->to(at::kFloat);
  Oracle oracle(make_sgd);
  const DividedJob job(make_sgd, net);
  EXPECT_TRUE(close(job.update(0).to(at::kDouble), oracle.update(0), 0.1));
  EXPECT_TRUE(job.has_weights_of(oracle.net, 1e-3));
  net->named_parameters()["0.positions"].register_hook(
      [](const at::Tensor& gradient) { return gradient / 0; });
  job.update(1);
  EXPECT_TRUE(job.optimizer.step_was_skipped());
}

TEST_F(Pipelines, ACrossEntropyThatIgnoresTargetsNeedsTheirCount) {
  restart({.num_micro_batches = 2});
  const auto model = accelerator->prepare(make_mlp());
  const Batch batch{batch_at({}).data, on_device(at::tensor(Numbers{0, 1, 2, -100}))};
  const auto loss = [](const at::Tensor& output, const at::Tensor& target) {
    return torch::nn::functional::cross_entropy(output, target);
  };
  EXPECT_TRUE(refuses([&] { accelerator->pipeline_step(model, batch, loss); }, {"{.weight = f}"}));
}

TEST_F(Pipelines, WhatCannotRunIsRefusedByName) {
  ACCEL_REQUIRE_RANKS(2);
  const auto is_refused = [&](const auto& net, Fragments fragments) {
    return refuses([&] { static_cast<void>(accelerator->prepare(net)); }, fragments);
  };
  EXPECT_TRUE(refuses([&] { restart({.pp_size = 5}); }, {"pp_size 5", "does not divide"}));
  EXPECT_TRUE(refuses([&] { restart(staged({.pipeline_schedule = PipelineSchedule::VPP})); },
                      {"vpp_size above 1"}));
  restart({.pp_size = ranks});
  const auto short_model = accelerator->prepare(torch::nn::Sequential(torch::nn::Linear(2, 2)));
  EXPECT_TRUE(
      refuses([&] { accelerator->backward(short_model(on_device(at::ones({2}))).sum()); },
              {"no prepared model has stages", fmt::format("of {} modules or more", ranks)}));
  Pipeline listed;
  for (int stage = 0; stage <= ranks; ++stage) listed->add_stage(torch::nn::Tanh());
  EXPECT_TRUE(
      is_refused(listed, {fmt::format("multiple of {} stages, but it has {}", ranks, ranks + 1)}));

  DividedJob job;
  EXPECT_TRUE(refuses([&] { job.model(on_device(tokens_at(0).data)); },
                      {"on another stage", "pipeline_step()"}));
  const Batch cut(at::ones({3}), at::ones({2}));
  EXPECT_TRUE(refuses([&] { accelerator->pipeline_step(job.model, cut, plain_token_loss); },
                      {"by its rows"}));
  if (!device().is_cpu()) return;
  EXPECT_TRUE(refuses([&] { job.backward(rank); }, {"pipeline_step()", "the same batch"}));
}

}  // namespace
}  // namespace accel::tests
