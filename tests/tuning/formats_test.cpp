// qat, fp8, the overrides of autocast, and summed gradients. references_test.cpp has the rounding
// itself.
#include "support/untouched.hpp"

namespace accel::tests {
namespace {

namespace nn = torch::nn;
using enum ShardingStrategy;
using Names = std::vector<std::string>;

class NumberFormats : public UntouchedTest {
 protected:
  // The gradient of the first weight, which every layer affects.
  at::Tensor gradient_under(const Options& options, at::ScalarType dtype = at::kDouble) {
    restart(options);
    torch::manual_seed(0);
    net = decoder()();
    net->to(dtype);
    const auto model = accelerator->prepare(net);
    accelerator->pipeline_step(model, own_rows(sequences_at(0, 8)), sequence_loss);
    at::Tensor gradient;
    accelerator->summon_full_params(model, [&] { gradient = net->parameters()[0].grad().clone(); },
                                    {.with_grads = true});
    return gradient.to(at::kDouble);
  }

  // The dtypes of a product, a softmax, and their sum with a float32 tensor.
  std::vector<at::ScalarType> dtypes_under(Options options, bool opens_scope = false) {
    struct Probe : nn::Module {
      std::vector<at::ScalarType> forward(const at::Tensor& x) {
        const at::Tensor y = layer(x);
        return {y.scalar_type(), y.softmax(-1).scalar_type(), (x + y).scalar_type(),
                x.exp().scalar_type()};
      }
      nn::Linear layer = register_module("layer", nn::Linear(4, 4));
    };
    options.mixed_precision = PrecisionType::BF16;
    restart(options);
    const auto model = accelerator->prepare(std::make_shared<Probe>());
    const auto scope = opens_scope ? std::optional(accelerator->autocast()) : std::nullopt;
    return model(at::ones({2, 4}));
  }
};

TEST_F(NumberFormats, FakeQuantisationRoundsAlikeOnEveryMesh) {
  for (const bool is_channel_wise : {true, false}) {
    const QatOptions qat{.enabled = true, .weight_bits = 5, .channel_wise = is_channel_wise};
    const at::Tensor expected = gradient_under({.qat = qat});
    EXPECT_FALSE(close(expected, gradient_under({}), 1e-4));
    for (Options options :
         {Options{.activation_checkpointing = true, .sharding_strategy = FULL_SHARD},
          Options{.tp_size = 2, .pp_size = ranks / 2}, Options{.cp_size = 2}}) {
      options.qat = qat;
      EXPECT_TRUE(close(gradient_under(options), expected, 1e-12));
    }
  }
  EXPECT_TRUE(close(gradient_under({.qat = {.enabled = true, .skip_modules = Names{"block"}}}),
                    gradient_under({}), 0));
}

TEST_F(NumberFormats, SaveModelWritesFloatsOrIntegersWithScales) {
  restart({.sharding_strategy = FULL_SHARD, .qat = {.enabled = true, .weight_bits = 4}});
  const detail::TemporaryFolder own;
  const std::filesystem::path folder = accelerator->broadcast_object(own.path().string());
  const auto model = accelerator->prepare(nn::Sequential(nn::Linear(9, 5)));
  const at::Tensor weight = accelerator->get_state_dict(model)["0.weight"];
  accelerator->save_model(model, folder / "floats");
  accelerator->save_model(model, folder / "integers", {.quantized = true});
  const nn::Sequential loaded(nn::Linear(9, 5));
  load_checkpoint_in_model(loaded, folder / "floats");
  EXPECT_TRUE(close(loaded->parameters()[0], weight, 0));
  const at::Tensor scale = loaded->ptr(0)->register_buffer("weight_scale", at::zeros({5, 1}));
  load_checkpoint_in_model(loaded, folder / "integers");
  const at::Tensor integers = loaded->parameters()[0];
  EXPECT_TRUE(contains(read_file(folder / "integers/model.safetensors"), {"\"I8\""}));
  EXPECT_TRUE(close(integers, integers.round().clamp(-8, 7), 0));
  EXPECT_TRUE(((integers * scale - weight).abs() <= 0.501 * scale).all().item<bool>());
  restart({});
  EXPECT_TRUE(
      refuses([&] { accelerator->save_model(loaded, folder, {.quantized = true}); }, {"qat"}));
}

TEST_F(NumberFormats, Fp8IsCoarserThanBf16AndCloseToFloat32OnEveryMesh) {
  const at::Tensor exact = gradient_under({});
  const auto error_under = [&](Options options, PrecisionType precision) {
    options.mixed_precision = precision;
    return ((gradient_under(options, at::kFloat) - exact).norm() / exact.norm()).item<double>();
  };
  const double of_bf16 = error_under({}, PrecisionType::BF16);
  for (const Options& options :
       {Options{}, Options{.activation_checkpointing = true, .sharding_strategy = FULL_SHARD},
        Options{.tp_size = 2, .pp_size = ranks / 2}, Options{.fp8_format = Fp8Format::E4M3}}) {
    const double error = error_under(options, PrecisionType::FP8);
    EXPECT_GT(error, 2 * of_bf16);
    EXPECT_LT(error, 0.3);
  }
  EXPECT_GT(error_under({.fp8_format = Fp8Format::E5M2}, PrecisionType::FP8),
            error_under({.fp8_format = Fp8Format::E4M3}, PrecisionType::FP8));
  EXPECT_TRUE(is_fp8_available());
  const std::string notice = errors_of([&] { restart({.mixed_precision = PrecisionType::FP8}); });
  EXPECT_EQ(contains(notice, {"gains no speed"}),
            rank == 0 && (device().is_cpu() || !check_cuda_fp8_capability()));
}

TEST_F(NumberFormats, ListsAndGuardsOverrideAutocast) {
  constexpr auto low = at::kBFloat16;
  constexpr auto full = at::kFloat;
  using Dtypes = std::vector<at::ScalarType>;
  if (!device().is_cpu()) GTEST_SKIP() << "CUDA's autocast has other lists";
  EXPECT_EQ(dtypes_under({}), (Dtypes{low, low, full, full}));
  EXPECT_EQ(dtypes_under({.amp_white_list = Names{"exp", "elementwise_add"},
                          .amp_black_list = Names{"softmax"}}),
            (Dtypes{low, full, low, low}));
  EXPECT_EQ(dtypes_under({.amp_black_list = Names{"matmul_v2"}}), Dtypes(4, full));
  EXPECT_EQ(dtypes_under({.amp_black_weights = Names{"layer"}}), Dtypes(4, full));
  EXPECT_EQ(dtypes_under({.amp_promote = false}), (Dtypes{low, low, low, full}));
  EXPECT_EQ(dtypes_under({.amp_guard = true}), Dtypes(4, full));
  EXPECT_EQ(dtypes_under({.amp_guard = true}, true), (Dtypes{low, low, full, full}));
  EXPECT_TRUE(refuses([&] { dtypes_under({.amp_black_list = Names{"sofmax"}}); }, {"sofmax"}));
}

TEST_F(NumberFormats, O3KeepsMatricesAndTheirStateIn16Bits) {
  for (const auto strategy : {NO_SHARD, FULL_SHARD}) {
    EXPECT_TRUE(trains_like_one_process({.mixed_precision = PrecisionType::BF16,
                                         .amp_level = AmpLevel::O3,
                                         .sharding_strategy = strategy},
                                        decoder(), {8, 8}, 0.08));
    EXPECT_EQ(net->named_parameters()["blocks.0.up.weight"].scalar_type(), at::kBFloat16);
    EXPECT_EQ(net->named_parameters()["blocks.0.norm.weight"].scalar_type(), at::kFloat);
  }
}

TEST_F(NumberFormats, GradientsAreSummedWhereAsked) {
  for (const auto& [over_ranks, over_batches] :
       {std::pair(true, false), {false, true}, {true, true}}) {
    restart({.gradient_accumulation_steps = 3,
             .sum_over_ranks = over_ranks,
             .sum_over_micro_batches = over_batches});
    const auto layers = make_mlp();
    const auto plain = make_mlp();
    torch::optim::SGD sgd(layers->parameters(), 0);
    const auto [model, optimizer] = accelerator->prepare(layers, sgd);
    for (int64_t batch = 0; batch < 3; ++batch) {
      const auto scope = accelerator->accumulate();
      accelerator->backward(loss_of(layers, batch_at({.micro_batch = batch, .rank = rank})));
      optimizer.step();
      for (int64_t other = 0; other < ranks; ++other)
        (loss_of(plain, batch_at({.micro_batch = batch, .rank = other})) /
         (over_ranks ? 1 : ranks) / (over_batches ? 1 : 3))
            .backward();
    }
    EXPECT_TRUE(match(gradients_of(layers->parameters()), gradients_of(plain->parameters())));
  }
}

}  // namespace
}  // namespace accel::tests
