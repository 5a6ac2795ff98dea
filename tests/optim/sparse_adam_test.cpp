#include "support/training.hpp"

namespace accel::tests {
namespace {

at::Tensor three_rows() { return at::arange(6, at::kDouble).view({3, 2}).requires_grad_(); }

SparseAdamOptions unusual_options() { return SparseAdamOptions(0.1).betas({0.8, 0.9}).eps(1e-2); }

void step_on_rows(SparseAdam& adam, const Numbers& rows) {
  adam.zero_grad();
  const at::Tensor weight = adam.param_groups()[0].params()[0];
  adam.step([&] {
    auto loss = at::embedding(weight, at::tensor(rows), -1, false, /*sparse=*/true).square().sum();
    loss.backward();
    return loss;
  });
}

TEST(SparseAdamSteps, AreThoseOfPyTorchAndLeaveOtherRowsAlone) {
  // What torch.optim.SparseAdam makes of the same steps, without and with `maximize`.
  const std::vector<double> lowered{0.0, 0.8265457277864026, 2.0,
                                    3.0, 3.8007649128598393, 4.80061035394716};
  const std::vector<double> raised{0.0, 1.1759910778660698, 2.0,
                                   3.0, 4.199388184542344,  5.199510976202614};
  for (const bool maximizes : {false, true}) {
    const at::Tensor weight = three_rows();
    const SparseAdamOptions options = unusual_options().maximize(maximizes);
    SparseAdam adam({torch::optim::OptimizerParamGroup(
        {weight}, std::make_unique<SparseAdamOptions>(options))});
    for (const Numbers& rows : {Numbers{0, 2, 0}, Numbers{2}, Numbers{}, Numbers{0}})
      step_on_rows(adam, rows);
    EXPECT_TRUE(close(weight.flatten(), at::tensor(maximizes ? raised : lowered), 1e-15));
  }
}

TEST(SparseAdamSteps, GoOnExactlyAfterTorchSaveAndLoad) {
  const at::Tensor weight = three_rows();
  SparseAdam adam({weight}, unusual_options().maximize(true));
  step_on_rows(adam, {0, 1});
  std::stringstream saved;
  torch::save(adam, saved);
  const at::Tensor copy = weight.detach().clone().requires_grad_();
  SparseAdam loaded({copy});
  torch::load(loaded, saved);
  step_on_rows(adam, {1, 2});
  step_on_rows(loaded, {1, 2});
  EXPECT_TRUE(close(copy, weight, 0));
}

TEST(SparseAdamSteps, RefuseADenseGradientBeforeAnyChange) {
  const Weights weights{three_rows(), three_rows()};
  SparseAdam adam(weights);
  weights[0].mutable_grad() = at::ones_like(weights[0]).to_sparse(1);
  weights[1].mutable_grad() = at::ones_like(weights[1]);
  EXPECT_TRUE(refuses([&] { adam.step(); }, {"float64[3, 2] weight is dense", "sparse(true)"}));
  EXPECT_TRUE(close(weights[0], three_rows(), 0));
}

TEST(SparseAdamSteps, NeedOptionsInRangeAndDenseRealWeights) {
  const auto making = [](const at::Tensor& weight, const SparseAdamOptions& options) {
    return [=] { const SparseAdam adam({weight}, options); };
  };
  EXPECT_TRUE(refuses(making(three_rows(), 0), {"positive lr"}));
  EXPECT_TRUE(refuses(making(three_rows(), SparseAdamOptions().eps(0)), {"positive eps"}));
  EXPECT_TRUE(refuses(making(three_rows(), SparseAdamOptions().betas({0.9, 1})), {"betas"}));
  EXPECT_TRUE(refuses(making(at::eye(2).to_sparse(), {}), {"dense, real"}));
  EXPECT_TRUE(refuses(making(at::eye(2, at::kComplexFloat), {}), {"dense, real"}));
}

}  // namespace
}  // namespace accel::tests
