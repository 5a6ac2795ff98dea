// Programs that would leave each rank with a model of its own. Default settings must stop them.
#include "support/training.hpp"

namespace accel::tests {
namespace {

class Drift : public RankTest {
 protected:
  void step(int64_t update) {
    accelerator->backward(loss_of(net, batch_at({update, 0, rank})));
    optimizer.step();
    optimizer.zero_grad();
  }
  void train(int64_t updates) {
    for (const int64_t update : count_to(updates)) step(update);
  }

  torch::nn::Sequential net = make_mlp();
  std::unique_ptr<torch::optim::Optimizer> adamw = make_adamw(net->parameters());
  PreparedModel<torch::nn::Sequential> model = accelerator->prepare(net);
  PreparedOptimizer optimizer = accelerator->prepare(*adamw);
};

TEST_F(Drift, ByAnInitialisationIsFoundAtTheNextUpdate) {
  train(5);
  if (rank == 1) torch::nn::init::zeros_(net->parameters()[3]);
  EXPECT_TRUE(
      refuses([&] { step(5); }, {"2.bias differs between rank 0 and rank 1", "shared_random()"}));
}

TEST_F(Drift, ThatNoVersionCountsIsFoundBeforeASave) {
  train(2);
  net->parameters()[0].data().add_(rank);
  const auto folder = std::filesystem::temp_directory_path() / "accel-never-saved";
  EXPECT_TRUE(refuses([&] { accelerator->save_state(folder); }, {"0.weight differs"}));
  EXPECT_TRUE(refuses([&] { accelerator->save_model(model, folder); }, {"0.weight differs"}));
  EXPECT_FALSE(std::filesystem::exists(folder));
}

TEST_F(Drift, ByAnEmbeddingWithMaxNormIsFound) {
  torch::nn::Embedding table(torch::nn::EmbeddingOptions(8, 16).max_norm(0.5));
  torch::optim::SGD sgd(table->parameters(), 0.1);
  const auto prepared = accelerator->prepare(table);
  const auto own = accelerator->prepare(sgd);
  accelerator->backward(prepared(at::tensor(int64_t{rank})).sum());
  EXPECT_TRUE(refuses([&] { own.step(); }, {"weight differs", "max_norm"}));
}

TEST_F(Drift, OfOneRoundingIsMended) {
  if (rank == 1) net->parameters()[2].data().mul_(1 + 1e-15);
  step(0);
  EXPECT_TRUE(same_on_all_ranks(net->parameters()[2]));
}

TEST_F(Drift, ByAPlainBackwardAndAPlainStepIsFound) {
  torch::optim::SGD sgd(net->parameters(), 0.1);
  const auto plain_step = [&] {
    sgd.zero_grad();
    loss_of(net, batch_at({.rank = rank})).backward();
    sgd.step();
  };
  plain_step();
  EXPECT_TRUE(refuses(plain_step, {"each rank is training its own model", "accelerator.backward"}));
}

TEST_F(Drift, ByClippingAPlainBackwardsGradientIsFound) {
  loss_of(net, batch_at({.rank = rank})).backward();
  torch::nn::utils::clip_grad_norm_(net->parameters(), 1e-3);
  EXPECT_TRUE(refuses([&] { optimizer.step(); }, {"plain loss.backward()", "clipping"}));
}

TEST_F(Drift, OfALoadersPositionNamesBoth) {
  const auto loader = accelerator->prepare(DataLoader(at::arange(4 * ranks), {}));
  const auto loop = [&] {
    for (const bool is_first : {true, false}) {
      for (const auto& row : loader) {
        step(0);
        if (is_first && rank == 1 && row.item<int64_t>() > ranks) break;
      }
    }
  };
  EXPECT_TRUE(refuses(loop, {"does not match across ranks", "batch 2 of epoch 0", "rank 1",
                             "batch 0 of epoch 0 of loader #1 after 1 break"}));
}

}  // namespace
}  // namespace accel::tests
