#include <accel/accel.h>

#include <ATen/DLConvertor.h>

#include "foreign/plain.hpp"

namespace accel::tests::foreign {
namespace {

accel_array array_of(const at::Tensor& tensor) {
  const accel_type other = tensor.is_floating_point() ? ACCEL_FLOAT32 : ACCEL_INT32;
  return {tensor.data_ptr(), tensor.scalar_type() == at::kDouble ? ACCEL_FLOAT64 : other,
          static_cast<int>(tensor.dim()), tensor.sizes().data(), tensor.strides().data()};
}

AssertionResult is_ok(accel_status status) {
  if (status == ACCEL_OK) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << accel_last_error();
}

AssertionResult fails(accel_status status, Fragments fragments) {
  if (status == ACCEL_OK) return ::testing::AssertionFailure() << "the call succeeded";
  return contains(accel_last_error(), fragments);
}

class CTrainer : public ::testing::Test {
 protected:
  void SetUp() override { make_script().save(file); }
  void TearDown() override {
    for (accel_trainer* trainer : made) EXPECT_TRUE(is_ok(accel_trainer_destroy(trainer)));
    for (const std::string& name : variables) unsetenv(name.c_str());
  }

  void set_flag(const std::string& variable, const char* value) {
    setenv(variables.emplace_back(variable).c_str(), value, 1);
  }

  accel_trainer* create(const char* config) {
    accel_trainer* trainer = nullptr;
    if (accel_trainer_create(file.c_str(), config, &trainer) != ACCEL_OK)
      throw std::runtime_error(accel_last_error());
    return made.emplace_back(trainer);
  }

  // The ranks get different numbers of rows.
  at::Tensor own(const at::Tensor& rows) {
    return rows.tensor_split(accel_trainer_data_size(made.at(0)))[accel_trainer_data_rank(made[0])];
  }

  double train(accel_trainer* trainer, const at::Tensor& inputs, const at::Tensor& targets) {
    const at::Tensor own_inputs = own(inputs);
    const at::Tensor own_targets = own(targets);
    const accel_array input = array_of(own_inputs);
    const accel_array target = array_of(own_targets);
    double loss = 0;
    EXPECT_TRUE(is_ok(accel_trainer_train(trainer, &input, 1, &target, &loss)));
    return loss;
  }

  static at::Tensor predict(accel_trainer* trainer, const at::Tensor& inputs) {
    at::Tensor outputs = at::empty({4, inputs.size(0)}, at::kDouble).t();
    const accel_array input = array_of(inputs);
    const accel_array output = array_of(outputs);
    EXPECT_TRUE(is_ok(accel_trainer_predict(trainer, &input, 1, &output)));
    return outputs;
  }

  detail::TemporaryFolder folder;
  std::string file = folder.path() / "model.pt";
  std::vector<accel_trainer*> made;
  std::vector<std::string> variables;
  Plain plain;
  at::Tensor x = at::arange(21, at::kDouble).cos().view({3, 7}).t();
  at::Tensor y = at::arange(28, at::kDouble).sin().view({7, 4});
};

TEST_F(CTrainer, TwoTrainersEachMatchPlainLibTorch) {
  accel_trainer* fitting = create("loss: mse\noptimizer: {type: sgd, lr: 0.1, momentum: 0.9}");
  accel_trainer* sorting = create(
      "loss: {type: cross_entropy, ignore_index: 2}\r\n"
      "optimizer: {type: AdamW, lr: 1e-2, betas: [0.8, 0.9]}\r\n"
      "schedule: {type: step, step_size: 2, gamma: 0.5}\r\n");
  Plain other;
  torch::optim::SGD sgd(plain.weights, torch::optim::SGDOptions(0.1).momentum(0.9));
  torch::optim::AdamW adamw(other.weights, torch::optim::AdamWOptions(0.01).betas({0.8, 0.9}));
  const at::Tensor classes = at::tensor({2, 2, 2, 0, 1, 3, 0}, at::kInt);
  for (const double rate : {0.01, 0.01, 0.005, 0.005, 0.0025}) {
    adamw.param_groups()[0].options().set_lr(rate);
    EXPECT_NEAR(train(fitting, x, y), Plain::step(sgd, at::mse_loss(plain(x), y)), 1e-10);
    const at::Tensor loss =
        at::cross_entropy_loss(other(x), classes.to(at::kLong), {}, at::Reduction::Mean, 2);
    EXPECT_NEAR(train(sorting, x, classes), Plain::step(adamw, loss), 1e-10);
  }
  EXPECT_TRUE(close(predict(fitting, x), plain(x), 1e-10));
  EXPECT_TRUE(close(predict(sorting, x), other(x), 1e-10));
  EXPECT_EQ(accel_trainer_steps(fitting), 5);
}

TEST_F(CTrainer, ClassesMayLieOnAnotherDim) {
  accel_trainer* trainer = create("loss: {type: cross_entropy, class_dim: 1}");
  const at::Tensor inputs = at::arange(30, at::kDouble).sin().view({2, 5, 3});
  const at::Tensor classes = at::arange(8, at::kInt).remainder(5).view({2, 4});
  const accel_array input = array_of(inputs);
  const accel_array target = array_of(classes);
  double loss = 0;
  ASSERT_TRUE(is_ok(accel_trainer_evaluate(trainer, &input, 1, &target, &loss)));
  EXPECT_NEAR(loss, at::cross_entropy_loss(plain(inputs), classes.to(at::kLong)).item<double>(),
              1e-10);
}

TEST_F(CTrainer, AccumulationCountsOnlyTheBatchesThatWereTaken) {
  set_flag("ACCEL_GRADIENT_ACCUMULATION_STEPS", "2");
  set_flag("ACCEL_SHARDING_STRATEGY", "FULL_SHARD");
  accel_trainer* trainer = create("loss: mse\noptimizer: {type: sgd, lr: 0.1}");
  accel_trainer* other = create("loss: mse\noptimizer: sgd");
  torch::optim::SGD sgd(plain.weights, 0.1);
  const accel_array input = array_of(x);
  const accel_array target = array_of(y);
  for (int window = 0; window < 2; ++window) {
    train(trainer, x.slice(0, 0, 3), y.slice(0, 0, 3));
    EXPECT_TRUE(fails(accel_trainer_train(other, &input, 1, &target, nullptr), {"in a row"}));
    EXPECT_TRUE(fails(accel_trainer_train(trainer, &input, 1, &input, nullptr), {"the target is"}));
    train(trainer, x.slice(0, 3), y.slice(0, 3));
    Plain::step(sgd, at::mse_loss(plain(x), y));
  }
  EXPECT_TRUE(close(predict(trainer, x), plain(x), 1e-10));
}

TEST_F(CTrainer, TheHostMaySupplyTheGradientAndReuseItsInputs) {
  accel_trainer* trainer = create("optimizer: {type: sgd, lr: 0.1}");
  const at::Tensor inputs = own(x).clone();
  const at::Tensor outputs = at::empty_like(own(y));
  const accel_array input = array_of(inputs);
  const accel_array output = array_of(outputs);
  EXPECT_TRUE(fails(accel_trainer_backward(trainer, &output), {"accel_trainer_forward() first"}));
  ASSERT_TRUE(is_ok(accel_trainer_forward(trainer, &input, 1, &output)));
  inputs.zero_();
  outputs.sub_(own(y)).mul_(2 * accel_trainer_data_size(trainer));
  EXPECT_TRUE(fails(accel_trainer_backward(trainer, &input), {"the gradient is"}));
  ASSERT_TRUE(is_ok(accel_trainer_backward(trainer, &output)));
  torch::optim::SGD sgd(plain.weights, 0.1);
  Plain::step(sgd, (plain(x) - y).square().sum());
  EXPECT_TRUE(close(predict(trainer, x), plain(x), 1e-10));
}

TEST_F(CTrainer, ArraysMayRunBackwardsOrComeThroughDlpack) {
  accel_trainer* trainer = create("");
  const at::Tensor inputs = x.contiguous();
  const at::Tensor outputs = at::zeros({8, 4}, at::kFloat);
  DLManagedTensor* packed = at::toDLPack(outputs);
  DLTensor rest = packed->dl_tensor;
  Numbers shape{7, 4};
  rest.shape = shape.data();
  rest.byte_offset += 4 * sizeof(float);
  const Numbers backwards{-3, 1};
  const accel_array input{inputs[6].data_ptr(), ACCEL_FLOAT64, 2, inputs.sizes().data(),
                          backwards.data()};
  const accel_array output{&rest, ACCEL_DLPACK, 0, nullptr, nullptr};
  EXPECT_TRUE(is_ok(accel_trainer_predict(trainer, &input, 1, &output)));
  packed->deleter(packed);
  EXPECT_TRUE(close(outputs.slice(0, 1), plain(x).flip(0).to(at::kFloat), 1e-6));
  EXPECT_EQ(outputs[0].count_nonzero().item<int64_t>(), 0);
}

TEST_F(CTrainer, DlpackReadsAndWritesGpuMemory) {
  ACCEL_REQUIRE_CUDA();
  accel_trainer* trainer = create("loss: mse\noptimizer: {type: sgd, lr: 0.1}");
  const at::Tensor outputs = at::zeros({4, 7}, at::dtype(at::kDouble).device(at::kCUDA)).t();
  std::vector<std::shared_ptr<DLManagedTensor>> packed;
  const auto pack = [&](const at::Tensor& tensor) {
    packed.emplace_back(at::toDLPack(tensor.cuda()), [](auto* own) { own->deleter(own); });
    return accel_array{&packed.back()->dl_tensor, ACCEL_DLPACK, 0, nullptr, nullptr};
  };
  const std::array arrays{pack(own(x)), pack(own(y)), pack(x), pack(outputs)};
  ASSERT_TRUE(is_ok(accel_trainer_train(trainer, arrays.data(), 1, &arrays[1], nullptr)));
  ASSERT_TRUE(is_ok(accel_trainer_predict(trainer, &arrays[2], 1, &arrays[3])));
  torch::optim::SGD sgd(plain.weights, 0.1);
  Plain::step(sgd, at::mse_loss(plain(x), y));
  EXPECT_TRUE(close(outputs, plain(x), 1e-10));
}

TEST_F(CTrainer, BadConfigsGiveAStatusAndNameTheCause) {
  const std::vector<std::pair<const char*, std::string_view>> cases{
      {"loss: [mse", "not valid YAML"},
      {"mse", "key: value"},
      {"loss: nse", "loss needs one of mse,"},
      {"loss: mse\nloss: l1", ":2: loss is given twice"},
      {"optimiser: sgd", "'optimiser' is unknown"},
      {"optimizer: {type: adam, momentum: 0.9}", "'momentum' is unknown"},
      {"optimizer: {lr: 1}", "optimizer needs the key type"},
      {"optimizer:\n  type: sgd\n  lr: 0,1", ":3: lr needs a number"},
      {"optimizer: {type: adam, betas: [0.9]}", "two numbers"},
      {"optimizer: sgd\nschedule: cosine", "needs the key total_steps"},
      {"schedule: constant", "no optimizer"},
      {"allow_eval_mode: true", "only for a model in a .pt2"},
      {nullptr, "NULL"}};
  create("");
  for (const auto& [config, words] : cases) {
    accel_trainer* trainer = made[0];
    EXPECT_TRUE(fails(accel_trainer_create(file.c_str(), config, &trainer), {words}));
    EXPECT_EQ(trainer, nullptr);
  }
}

TEST_F(CTrainer, BadArgumentsGiveAStatusAndChangeNothing) {
  EXPECT_TRUE(fails(accel_save_state(nullptr), {"no trainer is alive"}));
  EXPECT_TRUE(fails(accel_trainer_create(file.c_str(), "", nullptr), {"NULL"}));
  accel_trainer* trainer = create("loss: mse\noptimizer: sgd");
  accel_trainer* gone = nullptr;
  EXPECT_TRUE(fails(accel_trainer_create("missing.pt", "", &gone), {"missing.pt"}));
  gone = create("");
  made.pop_back();
  ASSERT_TRUE(is_ok(accel_trainer_destroy(gone)));
  EXPECT_EQ(accel_trainer_data_size(gone), -1);

  const accel_array input = array_of(x);
  const accel_array target = array_of(y);
  EXPECT_TRUE(fails(accel_trainer_train(gone, &input, 1, &target, nullptr), {"was destroyed"}));
  EXPECT_TRUE(fails(accel_trainer_train(nullptr, &input, 1, &target, nullptr), {"is NULL"}));
  EXPECT_TRUE(fails(accel_trainer_train(trainer, nullptr, 1, &target, nullptr), {"are NULL"}));
  EXPECT_TRUE(fails(accel_trainer_train(trainer, &input, 0, &target, nullptr), {"0 inputs"}));
  EXPECT_TRUE(fails(accel_trainer_train(trainer, &target, 1, &target, nullptr), {"7x4"}));
  EXPECT_TRUE(fails(accel_trainer_predict(trainer, &input, 1, &input), {"cannot hold"}));
  EXPECT_TRUE(fails(accel_trainer_save_model(trainer, nullptr), {"needs a path"}));
  EXPECT_TRUE(fails(accel_log(nullptr, 1), {"NULL"}));
  const Numbers negative{7, -4};
  const std::vector<std::pair<accel_array, std::string_view>> cases{
      {{nullptr, ACCEL_FLOAT64, 2, target.shape, nullptr}, "the data of the target is NULL"},
      {{target.data, ACCEL_FLOAT64, 2, nullptr, nullptr}, "the shape of the target is NULL"},
      {{target.data, ACCEL_FLOAT64, 2, negative.data(), nullptr}, "impossible shape"},
      {{target.data, ACCEL_FLOAT64, -1, target.shape, nullptr}, "-1 dims"},
      {{}, "has no type"}};
  // Only one rank errs, and all hear of it.
  for (const auto& [bad, words] : cases) {
    const accel_array* given = accel_trainer_data_rank(trainer) == 0 ? &bad : &target;
    EXPECT_TRUE(fails(accel_trainer_train(trainer, &input, 1, given, nullptr), {words}));
  }
  EXPECT_EQ(accel_trainer_steps(trainer), 0);
  EXPECT_TRUE(close(predict(trainer, x), plain(x)));
}

}  // namespace
}  // namespace accel::tests::foreign
