#include <accel/accel.h>

#include <c10/util/ScopeExit.h>

#include "support/checks.hpp"

namespace accel::tests::foreign {
namespace {

using CTrainerOnTwoRanks = FileTest;

TEST_F(CTrainerOnTwoRanks, ASplitModelTrainsAndPredictsOnEveryRank) {
  ASSERT_TRUE(succeeded(testing::run({"python3", PROJECT_FOLDER "/examples/fortran/make_model.py"},
                                     {.directory = temp_dir()})));
  const std::string file = temp_dir() / "surrogate.pt2";
  const at::Tensor x = at::arange(85, at::kDouble).sin().view({5, 17});
  const at::Tensor y = at::arange(5, at::kDouble).view({5, 1});

  std::vector<at::Tensor> weights;
  for (const at::Tensor& weight : ExportedModel(file)->parameters())
    weights.push_back(weight.detach().to(at::kDouble).requires_grad_());
  const auto plain = [&] {
    const at::Tensor hidden = at::silu(at::linear(x, weights[0], weights[1]));
    return at::linear(at::silu(at::linear(hidden, weights[2], weights[3])), weights[4], weights[5]);
  };
  at::mse_loss(plain(), y).backward();
  torch::optim::SGD(weights, 0.1).step();

  for (const char* size : {"ACCEL_PP_SIZE", "ACCEL_TP_SIZE"}) {
    setenv(size, "2", 1);
    accel_trainer* trainer = nullptr;
    const auto clean_up = c10::make_scope_exit([&] {
      accel_trainer_destroy(trainer);
      unsetenv(size);
    });
    const char* config = "loss: mse\noptimizer: {type: sgd, lr: 0.1}";
    ASSERT_EQ(accel_trainer_create(file.c_str(), config, &trainer), ACCEL_OK) << accel_last_error();
    EXPECT_EQ(accel_trainer_data_size(trainer), 1);
    const at::Tensor values = y.clone();
    const accel_array input{x.data_ptr(), ACCEL_FLOAT64, 2, x.sizes().data(), nullptr};
    const accel_array other{values.data_ptr(), ACCEL_FLOAT64, 2, y.sizes().data(), nullptr};
    EXPECT_EQ(accel_trainer_train(trainer, &input, 1, &other, nullptr), ACCEL_OK)
        << accel_last_error();
    EXPECT_EQ(accel_trainer_predict(trainer, &input, 1, &other), ACCEL_OK) << accel_last_error();
    EXPECT_TRUE(close(values, plain(), 1e-5)) << size;
  }
}

}  // namespace
}  // namespace accel::tests::foreign
