#include "support/training.hpp"

namespace accel::tests {
namespace {

using LocalSgd = RankTest;

// Every rank's model and optimizer, in one process.
class LocalOracle {
 public:
  LocalOracle(int ranks, const MakeOptimizer& make_optimizer) {
    for (int rank = 0; rank < ranks; ++rank) {
      optimizers_.push_back(make_optimizer(models_.emplace_back(make_mlp())->parameters()));
    }
  }

  void step_apart(int64_t update) {
    for (int64_t rank = 0; rank < std::ssize(models_); ++rank) {
      for (const int64_t micro_batch : {0, 1}) {
        (loss_of(models_[rank], batch_at({update, micro_batch, rank})) / 2).backward();
      }
      optimizers_[rank]->step();
      optimizers_[rank]->zero_grad();
    }
  }

  void step_together(int64_t update) {
    const auto count = 2 * std::ssize(models_);
    for (int64_t index = 0; index < count; ++index) {
      (loss_of(models_[0], batch_at({update, index % 2, index / 2})) / count).backward();
    }
    optimizers_[0]->step();
    optimizers_[0]->zero_grad();
  }

  void average() {
    using namespace torch::nn::utils;
    std::vector<at::Tensor> vectors;
    vectors.reserve(models_.size());
    for (const auto& model : models_) vectors.push_back(parameters_to_vector(model->parameters()));
    const auto mean = at::stack(vectors).mean(0).detach();
    for (const auto& model : models_) vector_to_parameters(mean.clone(), model->parameters());
  }

  [[nodiscard]] Weights weights(int rank) const { return models_[rank]->parameters(); }

 private:
  std::vector<torch::nn::Sequential> models_;
  std::vector<std::unique_ptr<torch::optim::Optimizer>> optimizers_;
};

TEST_F(LocalSgd, AveragesEveryFewUpdatesAndThenTrainsTogetherAgain) {
  for (const MakeOptimizer& make_optimizer : std::vector<MakeOptimizer>{make_sgd, make_adamw}) {
    restart({.gradient_accumulation_steps = 2, .scaler = {.enabled = true}});
    LocalOracle oracle(ranks, make_optimizer);
    auto net = make_mlp();
    const auto plain = make_optimizer(net->parameters());
    const auto model = accelerator->prepare(net);
    const auto optimizer = accelerator->prepare(*plain);
    const auto step = [&](int64_t update) {
      for (const int64_t micro_batch : {0, 1}) {
        const auto scope = accelerator->accumulate();
        accelerator->backward(loss_of(net, batch_at({update, micro_batch, rank})));
        optimizer.step();
        optimizer.zero_grad();
      }
    };
    accelerator->local_sgd(3, [&] {
      for (int64_t update = 1; update <= 7; ++update) {
        step(update);
        oracle.step_apart(update);
        if (update % 3 == 0) oracle.average();
        EXPECT_TRUE(close(net->parameters()[0], oracle.weights(rank)[0])) << "update " << update;
      }
    });
    oracle.average();
    for (int64_t update = 8; update <= 9; ++update) {
      step(update);
      oracle.step_together(update);
    }
    EXPECT_TRUE(match(net->parameters(), oracle.weights(0)));
  }
}

TEST_F(LocalSgd, TakesOverTheStateThatRanksShared) {
  const auto weight = torch::zeros({200}, at::dtype(at::kDouble).requires_grad(true));
  torch::optim::SGD sgd({weight}, torch::optim::SGDOptions(1).momentum(0.5));
  const auto optimizer = accelerator->prepare(sgd);
  const auto step = [&](double gradient) {
    accelerator->backward(weight.sum() * gradient);
    optimizer.step();
    optimizer.zero_grad();
  };
  step(2);
  accelerator->local_sgd(5, [&] {
    step(rank);
    EXPECT_TRUE(close(weight, at::full({200}, -3 - rank)));
  });
  EXPECT_TRUE(match({weight}, {at::full({200}, -3 - ((ranks - 1) / 2.0))}));
}

TEST_F(LocalSgd, RefusesBadUse) {
  EXPECT_TRUE(refuses([&] { accelerator->local_sgd(0, [] {}); }, {"1 step or more"}));
  ACCEL_REQUIRE_RANKS(2);
  EXPECT_TRUE(refuses([&] { accelerator->local_sgd(1 + rank, [] {}); }, {"every 2 steps"}));
  EXPECT_TRUE(refuses([&] { accelerator->local_sgd(1, [&] { accelerator->local_sgd(1, [] {}); }); },
                      {"inside local_sgd()"}));
  EXPECT_TRUE(trains_like_one_process({}));
}

}  // namespace
}  // namespace accel::tests
