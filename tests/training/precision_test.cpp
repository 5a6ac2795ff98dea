// Autocast, and low-precision weights with float32 masters.
#include <ATen/autocast_mode.h>
#include <torch/script.h>

#include "optim/half_speed.hpp"
#include "support/training.hpp"

namespace accel::tests {
namespace {

using namespace torch::nn;

class Precision : public RankTest {
 protected:
  void use(Options options) {
    if (!options.mixed_precision) options.mixed_precision = PrecisionType::BF16;
    warnings = errors_of([&] { restart(std::move(options)); });
  }

  std::string warnings;
  at::Tensor inputs = float_batch_at({}).data;
};

at::ScalarType product_dtype() {
  const auto matrix = on_device(at::ones({2, 2}));
  return matrix.mm(matrix).scalar_type();
}

// Plain LibTorch's autocast.
at::Tensor forward_in(at::ScalarType dtype, Sequential model, const at::Tensor& inputs) {
  at::autocast::set_autocast_enabled(device().type(), true);
  at::autocast::set_autocast_dtype(device().type(), dtype);
  const auto outputs = model->forward(inputs);
  at::autocast::set_autocast_enabled(device().type(), false);
  at::autocast::clear_cache();
  return outputs.to(at::kFloat);
}

struct HeadsImpl : Module {
  std::tuple<at::Tensor, std::vector<at::Tensor>, int> forward(const at::Tensor& x) {
    return {linear(x), {linear(x), linear(x).argmax(1)}, 7};
  }
  at::Tensor encode(const at::Tensor& x) { return linear(x); }
  // As in self-conditioning: the first use of the weight records no graph.
  at::Tensor twice(const at::Tensor& x) {
    const auto guess = (torch::NoGradGuard(), linear(x));
    return linear(x) + guess;
  }

  Linear linear = register_module("linear", Linear(6, 3));
};
TORCH_MODULE(Heads);

TEST_F(Precision, CoversEveryWayOfCallingTheModel) {
  for (const auto& [precision, dtype] :
       {std::pair(PrecisionType::BF16, at::kBFloat16), std::pair(PrecisionType::FP16, at::kHalf)}) {
    use({.mixed_precision = precision});
    const auto model = accelerator->prepare(Heads());
    const auto [first, others, number] = model(inputs);
    EXPECT_EQ(first.scalar_type(), at::kFloat);
    EXPECT_EQ(others[0].scalar_type(), at::kFloat);
    EXPECT_EQ(others[1].scalar_type(), at::kLong);
    EXPECT_EQ(std::get<0>(model->forward(inputs)).scalar_type(), dtype);
    EXPECT_TRUE(model->encode(inputs).equal(first.to(dtype)));
    EXPECT_TRUE(model->twice(inputs).requires_grad());
    EXPECT_EQ(model->linear->weight.scalar_type(), at::kFloat);
    EXPECT_EQ(product_dtype(), at::kFloat) << "the scope has ended";
    EXPECT_EQ(accelerator->mixed_precision(), precision);
  }
}

TEST_F(Precision, CoversTorchScript) {
  use({});
  torch::jit::Module script("Script");
  script.register_parameter("weight", torch::randn({6, 3}, at::requires_grad()), false);
  script.define("def forward(self, x):\n  y = x @ self.weight\n  return y, [y], {'y': y}\n");
  const auto model = accelerator->prepare(script);
  const auto expected =
      inputs.to(at::kBFloat16).mm(script.attr("weight").toTensor().to(at::kBFloat16));
  for (int call = 0; call < 4; ++call) {  // TorchScript optimises a function after a few calls.
    const auto items = model(inputs).toTuple()->elements().vec();
    for (const auto& result :
         {items[0], c10::IValue(items[1].toTensorVector()[0]), items[2].toGenericDict().at("y")}) {
      EXPECT_EQ(result.toTensor().scalar_type(), at::kFloat);
      EXPECT_TRUE(close(result.toTensor(), expected, 0));
    }
  }
}

TEST_F(Precision, ScopesNestAndSwitchItOff) {
  use({});
  const auto model = accelerator->prepare(Heads());
  {
    const auto on = accelerator->autocast();
    EXPECT_EQ(product_dtype(), at::kBFloat16);
    {
      // The model's temporary scope ends after this one has begun.
      const auto off = accelerator->autocast({.enabled = !model->is_training()});
      EXPECT_EQ(product_dtype(), at::kFloat);
      EXPECT_EQ(model->encode(inputs).scalar_type(), at::kFloat);
      const auto again = accelerator->autocast();
      EXPECT_EQ(model->encode(inputs).scalar_type(), at::kBFloat16);
    }
    EXPECT_EQ(product_dtype(), at::kBFloat16);
  }
  EXPECT_EQ(product_dtype(), at::kFloat);
  restart({});
  const auto without_mixed_precision = accelerator->autocast();
  EXPECT_EQ(product_dtype(), at::kFloat);
}

TEST_F(Precision, TrainsLikePlainAutocastAtBothLevelsInsideOneLongScope) {
  for (const AmpLevel level : {AmpLevel::O1, AmpLevel::O2}) {
    for (const MakeOptimizer& make_optimizer : std::vector<MakeOptimizer>{make_sgd, make_adamw}) {
      use({.gradient_accumulation_steps = 2, .amp_level = level});
      auto oracle = make_float_mlp();
      const auto oracle_optimizer = make_optimizer(oracle->parameters());
      auto net = make_float_mlp();
      const auto plain = make_optimizer(net->parameters());
      const auto [model, optimizer] = accelerator->prepare(net, *plain);
      for (int64_t update = 0; update < 3; ++update) {
        // Ranks are averaged after backward, which rounds differently from dividing before it.
        for (int64_t index = 0; index < int64_t{2} * ranks; ++index) {
          const Batch batch = float_batch_at({update, index / ranks, index % ranks});
          (at::mse_loss(forward_in(at::kBFloat16, oracle, batch.data), batch.target) / 2)
              .backward();
        }
        for (const auto& weight : oracle->parameters()) weight.grad().div_(ranks);
        oracle_optimizer->step();
        oracle_optimizer->zero_grad();
      }
      {
        const auto whole_loop = accelerator->autocast();
        for (int64_t index = 0; index < 6; ++index) {
          const auto scope = accelerator->accumulate();
          const Batch batch = float_batch_at({index / 2, index % 2, rank});
          accelerator->backward(at::mse_loss(net->forward(batch.data), batch.target));
          optimizer.step();
          optimizer.zero_grad();
        }
      }
      EXPECT_TRUE(match(accelerator->get_state_dict(model).values(), oracle->parameters(), 1e-6));
    }
  }
}

TEST_F(Precision, AccumulatesInFloat32) {
  for (const AmpLevel level : {AmpLevel::O1, AmpLevel::O2}) {
    use({.gradient_accumulation_steps = 512, .amp_level = level});
    const auto model = accelerator->prepare(Linear(LinearOptions(1, 1).bias(false)));
    for (int index = 0; index < 512; ++index) {
      const auto scope = accelerator->accumulate();
      accelerator->backward(model(on_device(at::ones({1, 1}))).sum());
    }
    // In bf16 the sum would stop growing at one half.
    EXPECT_TRUE(close(model->weight.grad(), at::ones({1, 1}), 0));
  }
}

TEST_F(Precision, LevelTwoLowersMatricesUntilTheHandleDies) {
  use({.amp_level = AmpLevel::O2});
  Sequential net(Linear(6, 6), LayerNorm(std::vector<int64_t>{4, 6}), Linear(6, 6), Linear(6, 6));
  const auto weights = net->parameters();
  weights[6].set_data(weights[4]);
  const auto first = weights[0].detach().clone();
  {
    const auto model = accelerator->prepare(net);
    std::vector<int64_t> sizes;
    sizes.reserve(weights.size());
    for (const auto& weight : weights) sizes.push_back(weight.element_size());
    EXPECT_EQ(sizes, (Numbers{2, 4, 4, 4, 4, 4, 4, 4})) << "not biases, norms or shared memory";
    accelerator->backward(model(inputs).sum());
    EXPECT_EQ(weights[0].grad().scalar_type(), at::kFloat);
  }
  EXPECT_TRUE(close(weights[0], first, 0));
  net->zero_grad();
  net->to(at::kDouble);
  net->forward(inputs.to(at::kDouble)).sum().backward();
  EXPECT_EQ(weights[0].grad().scalar_type(), at::kDouble);
}

TEST_F(Precision, LevelTwoKeepsSmallUpdatesAndTheProgramsWrites) {
  use({.amp_level = AmpLevel::O2});
  Linear net(LinearOptions(2, 1).bias(false));
  net->weight.data().fill_(1);
  const auto model = accelerator->prepare(net);
  torch::optim::Adagrad adagrad(net->parameters(), 1e-4);
  const auto optimizer = accelerator->prepare(adagrad);
  double expected = 1;
  for (int step = 1; step <= 4; ++step) {
    accelerator->backward(model(on_device(at::ones({1, 2}))).sum());
    optimizer.step();
    optimizer.zero_grad();
    expected -= 1e-4 / std::sqrt(step);
    net->weight.data()[0][1] = step + 1;
  }
  EXPECT_EQ(net->weight[0][0].item<double>(), 1) << "too small a change for bf16";
  EXPECT_TRUE(
      close(accelerator->get_state_dict(model)["weight"], torch::tensor({{expected, 5.0}}), 1e-6));
  EXPECT_TRUE(optimizer.param_groups()[0].params()[0].is_same(net->weight));
}

TEST_F(Precision, WarnsOnceWhereItIsSlow) {
  if (!device().is_cpu()) GTEST_SKIP() << "concerns CPUs";
  if (detail::slowdown_on_cpu(at::kHalf) < 4 && ranks == 1) GTEST_SKIP() << "needs slow fp16";
  use({.mixed_precision = PrecisionType::FP16});
  const auto model = accelerator->prepare(make_float_mlp());
  EXPECT_EQ(errors_of([&] { accelerator->backward(model(inputs).mean() * 1e-3); }), "");
  if (rank > 0) {
    EXPECT_EQ(warnings, "");
  }
  if (ranks == 1) {
    EXPECT_TRUE(contains(warnings, {"as long in float16 as in float32"}));
  }
}

}  // namespace
}  // namespace accel::tests
