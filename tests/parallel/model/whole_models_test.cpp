// Whole weights and whole models, beside tensor and pipeline parallelism.
#include "support/divided.hpp"
#include "support/own_optimizers.hpp"

namespace accel::tests {
namespace {

class WholeModels : public RankTest, public ::testing::WithParamInterface<int> {
 protected:
  void SetUp() override {
    ACCEL_REQUIRE_RANKS(4);
    restart(mesh());
  }

  static Options mesh() {
    constexpr auto full = ShardingStrategy::FULL_SHARD;
    const std::vector<Options> meshes{
        {.tp_size = 2, .pp_size = 2},
        {.sharding_strategy = full, .tp_size = 2},
        {.sharding_strategy = ShardingStrategy::SHARD_GRAD_OP, .pp_size = 2}};
    return meshes.at(GetParam());
  }
};

TEST_P(WholeModels, SummoningShowsWeightsAndGradientsAndKeepsOneRanksEdits) {
  Oracle oracle(make_sgd);
  DividedJob job(make_sgd);
  const Batch batch = tokens_at(0);
  job.backward(0);
  plain_token_loss(oracle.net->forward(batch.data), batch.target).backward();
  const auto edit = [](const torch::nn::Sequential& net) {
    for (const at::Tensor& weight : net->parameters()) {
      weight.data().mul_(0.9);
      weight.grad().mul_(0.5);
    }
  };
  accelerator->summon_full_params(
      job.model,
      [&] {
        EXPECT_TRUE(match(job.net->parameters(), oracle.net->parameters()));
        EXPECT_TRUE(
            match(gradients_of(job.net->parameters()), gradients_of(oracle.net->parameters())));
        if (rank != 1) return;
        EXPECT_TRUE(close(job.model(batch.data), oracle.net->forward(batch.data)));
        for (const at::Tensor& weight : job.net->parameters()) weight.data().mul_(0.9);
      },
      {.with_grads = true});
  for (const at::Tensor& weight : oracle.net->parameters()) weight.data().mul_(0.9);
  accelerator->summon_full_params(job.model, [&] { edit(job.net); }, {.with_grads = true});
  edit(oracle.net);

  job.optimizer.step();
  job.optimizer.zero_grad();
  oracle.optimizer->step();
  job.update(1);
  oracle.update(1);
  EXPECT_TRUE(job.has_weights_of(oracle.net));
}

TEST_P(WholeModels, AMatrixOptimizerMatchesOneProcessAndResumesOnAnotherMesh) {
  const detail::TemporaryFolder own;
  const std::filesystem::path folder = accelerator->broadcast_object(own.path().string());
  Oracle oracle(make_own<Orthogonalising>);
  int64_t update = 0;
  errors_of([&] {
    for (const Options& options : {mesh(), Options(), mesh()}) {
      restart(options);
      const DividedJob job(make_own<Orthogonalising>);
      if (update > 0) accelerator->load_state(folder / "saved");
      job.update(update);
      oracle.update(update++);
      EXPECT_TRUE(job.has_weights_of(oracle.net));
      accelerator->save_state(folder / "saved");
    }
  });
  accelerator->wait_for_everyone();
}

TEST_P(WholeModels, ModelsWithNothingToSplitTrainAndTeachBesideASplitOne) {
  using torch::nn::Linear;
  const auto make_head = [] {
    torch::manual_seed(5);
    Linear head(tiny_vocabulary, tiny_vocabulary);
    head->to(at::kDouble);
    return head;
  };
  Linear head = make_head();
  Linear oracle_head = make_head();
  const auto head_sgd = make_sgd(head->parameters());
  const auto oracle_head_sgd = make_sgd(oracle_head->parameters());
  const auto prepared_head = accelerator->prepare(head);
  const auto head_optimizer = accelerator->prepare(*head_sgd);
  Oracle oracle(make_sgd);
  const DividedJob job(make_sgd);
  auto teacher_net = make_plain_transformer();
  for (const at::Tensor& weight : teacher_net->parameters()) weight.requires_grad_(false);
  const auto teacher = accelerator->prepare(teacher_net);
  auto oracle_teacher = make_plain_transformer();

  for (int64_t update = 0; update < 2; ++update) {
    const at::Tensor all = tokens_at(update).data;
    const at::Tensor tokens = accelerator->split_between_processes(all);
    const at::Tensor taught = teacher(tokens);
    accelerator->pipeline_step(job.model, Batch(tokens, taught.argmax(-1)),
                               [](const at::Tensor& logits, const at::Tensor& target) {
                                 return vocab_parallel_cross_entropy(logits, target,
                                                                     tiny_vocabulary);
                               });
    job.optimizer.step();
    job.optimizer.zero_grad();
    accelerator->pipeline_step(prepared_head, Batch(taught, taught.flip(-1)),
                               [](const at::Tensor& output, const at::Tensor& target) {
                                 return at::mse_loss(output, target);
                               });
    head_optimizer.step();
    head_optimizer.zero_grad();

    const at::Tensor expected = oracle_teacher->forward(all).detach();
    (plain_token_loss(oracle.net->forward(all), expected.argmax(-1)) +
     at::mse_loss(oracle_head(expected), expected.flip(-1)))
        .backward();
    for (auto* sgd : {oracle.optimizer.get(), oracle_head_sgd.get()}) {
      sgd->step();
      sgd->zero_grad();
    }
  }
  EXPECT_TRUE(job.has_weights_of(oracle.net));
  EXPECT_TRUE(
      match(accelerator->get_state_dict(prepared_head).values(), oracle_head->parameters()));
}

INSTANTIATE_TEST_SUITE_P(, WholeModels, ::testing::Range(0, 3));

}  // namespace
}  // namespace accel::tests
