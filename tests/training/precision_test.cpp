// Autocast, and what the weights are inside and outside a forward.
#include <ATen/autocast_mode.h>
#include <torch/script.h>

#include "optim/half_speed.hpp"
#include "support/training.hpp"
#include "weights/precision.hpp"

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

// Every way in which a forward gets its weights in low precision without casting each one.
std::vector<Options> ways_with_masters() {
  using enum ShardingStrategy;
  return {{.amp_level = AmpLevel::O2},
          sharded(FULL_SHARD),
          sharded(FULL_SHARD, {.transport = Transport::Mpi, .amp_level = AmpLevel::O2}),
          sharded(SHARD_GRAD_OP, {.amp_level = AmpLevel::O2})};
}

struct LookupImpl : Module {
  at::Tensor embed(const at::Tensor& tokens) { return table(tokens) + position; }
  at::Tensor forward(const at::Tensor& tokens) {
    const auto rows = mix(embed(tokens));
    return at::mv(mix->weight, rows[0]) + at::mv(mix->weight * 2, rows[1].to(at::kFloat));
  }

  Embedding table =
      register_module("table", Embedding(EmbeddingOptions(5, 4).sparse(device().is_cpu())));
  at::Tensor position = register_parameter("position", torch::randn({2, 4}));
  Linear mix = register_module("mix", Linear(4, 4));
};
TORCH_MODULE(Lookup);

TEST_F(Precision, OnlyLevelTwoRoundsWeightsThatAutocastWouldNot) {
  for (const Options& options : ways_with_masters()) {
    use(options);
    Lookup net;
    const auto exact = net->embed(at::arange(2));
    const auto plain = net(at::arange(2));
    const auto model = accelerator->prepare(net);
    const auto tokens = on_device(at::arange(2));
    const auto embedded = model->embed(tokens);
    if (options.amp_level == AmpLevel::O2) {
      EXPECT_EQ(embedded.scalar_type(), at::kBFloat16);
    } else {
      EXPECT_TRUE(close(embedded, exact, 0));
    }
    const auto output = model(tokens);
    EXPECT_TRUE(close(output, plain, 0.05));
    accelerator->backward(output.sum());
    EXPECT_TRUE(close(net->embed(tokens), exact, 0));
  }
}

struct ManyLayersImpl : Module {
  at::Tensor forward(const at::Tensor& rows) {
    auto x = conv(rows.view({4, 2, 3})).transpose(1, 2) + table(rows.argmax(1) % 3).unsqueeze(1);
    x = std::get<0>(gru(encoder(x)));
    return at::einsum("abc,dc->abd", {x, table->weight});
  }

  Conv1d conv = register_module("conv", Conv1d(2, 4, 2));
  Embedding table = register_module("table", Embedding(3, 4));
  TransformerEncoderLayer encoder = register_module(
      "encoder",
      TransformerEncoderLayer(TransformerEncoderLayerOptions(4, 2).dim_feedforward(5).dropout(0)));
  GRU gru = register_module("gru", GRU(4, 4));
};
TORCH_MODULE(ManyLayers);

TEST_F(Precision, ShardingChangesNoRounding) {
  if (device().is_privateuseone()) GTEST_SKIP() << "the simulated GPU has no GRU";
  const auto train = [&](const Options& options) {
    use(options);
    torch::manual_seed(0);
    ManyLayers net;
    torch::jit::Module script("Script");
    script.register_parameter("weight", torch::randn({3, 3}, at::requires_grad()), false);
    script.define("def forward(self, x):\n  return x @ self.weight\n");
    Weights weights = net->parameters();
    weights.push_back(script.attr("weight").toTensor());
    const auto plain = make_sgd(weights);
    const auto [model, head, optimizer] = accelerator->prepare(net, script, *plain);
    for (int64_t update = 0; update < 2; ++update) {
      accelerator->backward(head(model(inputs)).toTensor().square().mean());
      optimizer.step();
      optimizer.zero_grad();
    }
    weights = accelerator->get_state_dict(model).values();
    weights.push_back(accelerator->get_state_dict(head)["weight"]);
    return weights;
  };
  const Weights replicated = train({});
  EXPECT_TRUE(match(train(sharded(ShardingStrategy::FULL_SHARD)), replicated, 1e-6));
}

TEST_F(Precision, AWeightIsItsFloat32MasterOutsideAForward) {
  for (const Options& options : ways_with_masters()) {
    use(options);
    const auto constant = [](double value) {
      Linear layer(LinearOptions(6, 3).bias(false));
      init::constant_(layer->weight, value);
      return layer;
    };
    const Linear online = constant(2.001);
    const Linear target = constant(1);
    const auto [online_model, target_model] = accelerator->prepare(online, target);
    auto expected = at::ones({3, 6});
    const torch::NoGradGuard no_gradients;
    for (int step = 0; step < 5; ++step) {
      target->weight.lerp_(online->weight, 0.001);
      target_model->weight.data().mul_(0.999).add_(online_model->weight, 0.001);
      const auto source = at::full({3, 6}, 2.001);
      expected.lerp_(source, 0.001).mul_(0.999).add_(source, 0.001);
    }
    EXPECT_TRUE(close(accelerator->get_state_dict(target_model)["weight"], expected, 1e-6));
    const auto ones = on_device(at::ones({6}));
    EXPECT_TRUE(close(at::mv(target->weight, ones), expected.sum(1), 1e-5));
    EXPECT_TRUE(close(target_model->weight.clone(), expected, 1e-6));
    EXPECT_TRUE(close(target_model(at::diag(ones)), expected.t().to(at::kBFloat16), 0));
  }
}

TEST_F(Precision, WeightsThatArriveIn16BitsGetMasters) {
  for (const Options& options : ways_with_masters()) {
    use(options);
    Sequential net(BatchNorm1d(4), Linear(4, 4), Linear(4, 4));
    for (const auto& weight : net->parameters()) init::constant_(weight, 1);
    for (const auto& weight : net[2]->parameters()) weight.requires_grad_(false);
    net->to(at::kBFloat16);
    torch::optim::Adagrad adagrad(net[1]->parameters(), 1e-3);
    const auto [model, optimizer] = accelerator->prepare(net, adagrad);
    double expected = 1;
    for (int step = 1; step <= 4; ++step) {
      accelerator->backward(model(on_device(at::ones({2, 4}, at::kBFloat16))).sum());
      optimizer.step();
      optimizer.zero_grad();
      expected -= 1e-3 / std::sqrt(step);
    }
    const auto state = accelerator->get_state_dict(model);
    EXPECT_TRUE(close(state["1.weight"], at::full({4, 4}, expected), 1e-6));
    EXPECT_TRUE(close(state["1.bias"], at::full({4}, expected), 1e-6));
    EXPECT_EQ(state["2.weight"].scalar_type(), at::kBFloat16) << "it is frozen";
  }
}

TEST_F(Precision, MastersKeepTiesAndStayUnallocated) {
  use({.amp_level = AmpLevel::O2});
  Sequential tied(Linear(3, 3), Linear(3, 3));
  tied->to(device(), at::kBFloat16);
  const auto weights = tied->parameters();
  weights[2].set_data(weights[0].t());
  const auto model = accelerator->prepare(tied);
  weights[0].data()[0][1] = 1.001;
  EXPECT_EQ(weights[2][1][0].item<float>(), 1.001F);

  Linear huge = nullptr;
  {
    const auto scope = init_empty_weights();
    huge = Linear(1 << 23, 1 << 23);
    huge->to(at::kBFloat16);
  }
  detail::give_float32_masters(detail::tensors_of(*huge));
  EXPECT_EQ(huge->weight.scalar_type(), at::kFloat);
}

TEST_F(Precision, SgdOn16BitWeightsIsLibTorchsPlainOne) {
  if (!device().is_cpu()) GTEST_SKIP() << "concerns the CPU's kernel";
  for (const auto dtype : {at::kBFloat16, at::kHalf}) {
    torch::manual_seed(0);
    const auto expected = at::randn({67}, dtype).requires_grad_();
    const auto weight = expected.detach().clone().requires_grad_();
    const auto oracle_optimizer = make_sgd({expected});
    const auto plain = make_sgd({weight});
    const auto optimizer = accelerator->prepare(*plain);
    for (int step = 0; step < 3; ++step) {
      expected.square().sum().backward();
      oracle_optimizer->step();
      oracle_optimizer->zero_grad();
      accelerator->backward(weight.square().sum());
      optimizer.step();
      optimizer.zero_grad();
    }
    EXPECT_TRUE(close(weight, expected, 0));
  }
}

TEST_F(Precision, LossesAndProductsTakeA16BitResultWithFloat32Operands) {
  use({});
  const auto model = accelerator->prepare(Heads());
  const auto output = model->encode(inputs).sigmoid();
  ASSERT_EQ(output.scalar_type(), at::kBFloat16);
  const auto other = on_device(at::rand({4, 3}));
  const auto labels = other.argmax(1);
  const auto loss = [&](const at::Tensor& x) {
    return at::binary_cross_entropy(x, other) + at::huber_loss(x, other) +
           at::nll_loss(x, labels, other[0]) + at::mv(x, other[0]).sum() +
           at::matmul(other.t(), x).sum() + at::dot(x[0], other[0]);
  };
  EXPECT_TRUE(close(loss(output), loss(output.to(at::kFloat)), 0));
  accelerator->backward(loss(output));
  EXPECT_TRUE(model->linear->weight.grad().defined());
}

TEST_F(Precision, RefusesToTrainTheOriginalModuleInFloat32) {
  for (const Options& options : {Options{}, sharded(ShardingStrategy::FULL_SHARD)}) {
    use(options);
    auto first = make_float_mlp();
    Linear second(3, 1);
    const auto [generator, critic] = accelerator->prepare(first, second);
    const auto is_refused = [&](const at::Tensor& output, std::string_view weight) {
      return refuses([&] { accelerator->backward(output.sum()); },
                     {"computed in float32", weight, "model(x)"});
    };
    EXPECT_TRUE(is_refused(first->forward(inputs), "holds 0.weight"));
    EXPECT_TRUE(is_refused(first[0]->as<Linear>()->forward(inputs), "holds 0.weight"));
    EXPECT_TRUE(is_refused(second(generator(inputs)), "holds weight"));

    accelerator->backward(critic(generator(inputs)).sum() + second(inputs.narrow(1, 0, 3)).sum());
    accelerator->backward(second->weight.mm(second->weight.t()).sum());
    const auto in_float32 = accelerator->autocast({.enabled = false});
    accelerator->backward(first->forward(inputs).sum());
  }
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
