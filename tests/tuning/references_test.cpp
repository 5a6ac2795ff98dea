// Adapters, number formats and optimizers beside the Python libraries that define them.
#include "support/checks.hpp"

namespace accel::tests {
namespace {

namespace nn = torch::nn;
using ByName = std::map<std::string, at::Tensor>;

class References : public RankTest {
 protected:
  void SetUp() override {
    const char* folder = std::getenv("ACCEL_REFERENCES");
    if (folder == nullptr || !std::filesystem::exists(folder) ||
        testing::run({"sh", "-c", "python -c 'import transformers'"}).exit_code != 0)
      GTEST_SKIP() << "needs the Python packages that ./dev test installs";
    if (!exists(work() / "references.pt")) ASSERT_TRUE(run_python({}));
    expected = read("references.pt");
    inputs = expected.at("inputs");
  }

  static std::filesystem::path work() {
    static const detail::TemporaryFolder folder;
    return folder.path();
  }
  static AssertionResult run_python(std::vector<std::string> words) {
    words.insert(words.begin(), {"python", PROJECT_FOLDER "/tests/tuning/references.py"});
    return succeeded(
        testing::run(words, {.timeout = std::chrono::minutes(5), .directory = work()}));
  }
  static ByName read(const std::string& name) {
    const std::string bytes = read_file(work() / name);
    ByName tensors;
    for (const auto& entry : torch::pickle_load({bytes.begin(), bytes.end()}).toGenericDict())
      tensors[entry.key().toStringRef()] = entry.value().toTensor();
    return tensors;
  }

  static nn::Sequential make_model() {
    nn::Sequential model({{"first", nn::Linear(48, 80)},
                          {"norm", nn::LayerNorm(std::vector<int64_t>{80})},
                          {"second", nn::Linear(80, 33)},
                          {"bend", nn::Tanh()},
                          {"head", nn::Linear(33, 16)}});
    load_checkpoint_in_model(model, work() / "base.pt");
    return model;
  }

  void expect_weights(const nn::Sequential& model, const std::string& name, double tolerance) {
    for (const auto& weight : model->named_parameters())
      EXPECT_TRUE(close(*weight, expected.at(name + ' ' + weight.key()), tolerance))
          << name << ' ' << weight.key();
  }

  // The tolerance is a share of each tensor's largest value.
  void expect_gradients(const std::string& name, const Options& options, double tolerance) {
    restart(options);
    const auto net = make_model();
    const auto model = accelerator->prepare(net);
    const at::Tensor given = inputs.clone().requires_grad_();
    // With more dims, LibTorch's Linear adds its bias in float32 where Python's rounds it first.
    ByName found{{"output", model(given.flatten(0, 1)).unflatten(0, {3, -1})}};
    accelerator->backward(found.at("output").sin().sum());
    found["input gradient"] = given.grad();
    for (const auto& weight : net->named_parameters()) found[weight.key()] = weight->grad();
    for (const auto& [key, actual] : found) {
      const at::Tensor& right = expected.at(fmt::format("{} {}", name, key));
      EXPECT_TRUE(close(actual, right, tolerance * right.abs().max().item<double>()))
          << name << ' ' << key;
    }
  }

  ByName expected;
  at::Tensor inputs;
};

TEST_F(References, AnAdapterFromPeftComputesSwitchesOffAndMergesAsThere) {
  auto net = make_model();
  load_adapter(net, work() / "adapter");
  EXPECT_TRUE(close(net->forward(inputs), expected.at("adapted"), 1e-5));
  EXPECT_TRUE(close(net->forward(inputs[0]), expected.at("adapted")[0], 1e-5));
  {
    const auto off = disable_adapter(net);
    EXPECT_TRUE(close(net->forward(inputs), expected.at("disabled"), 1e-5));
  }
  merge_adapter(net);
  expect_weights(net, "merged", 1e-6);
  EXPECT_TRUE(close(net->forward(inputs), expected.at("adapted"), 1e-5));
}

TEST_F(References, PeftOpensATrainedAdapter) {
  const auto net = make_model();
  add_lora(net, {.r = 2,
                 .target_modules = {"all-linear"},
                 .lora_alpha = 3,
                 .use_rslora = true,
                 .modules_to_save = {"norm"},
                 .rank_pattern = {{"se.*", 5}, {".*", 4}},
                 .alpha_pattern = {{"first", 9}}});
  torch::optim::AdamW adamw(net->parameters(), 0.05);
  const auto [model, optimizer] = accelerator->prepare(net, adamw);
  for (int step = 0; step < 3; ++step) {
    accelerator->backward(model(inputs).sin().mean());
    optimizer.step();
    optimizer.zero_grad();
  }
  accelerator->save_adapter(model, work() / "trained");
  ASSERT_TRUE(run_python({"trained"}));
  EXPECT_TRUE(close(read("opened.pt").at("output"), model(inputs), 1e-5));
  EXPECT_FALSE(close(expected.at("disabled"), model(inputs), 0.1));
}

TEST_F(References, FrozenLayersHaveTheValuesOfBitsAndBytes) {
  for (const auto& [name, kind] :
       {std::pair("nf4", Quantization::NF4), {"int8", Quantization::INT8}}) {
    restart({.quantize_frozen = kind});
    const auto net = make_model();
    for (const at::Tensor& weight : net->parameters()) weight.requires_grad_(false);
    const auto state = accelerator->get_state_dict(accelerator->prepare(net));
    for (const std::string layer : {"first", "second"})
      EXPECT_TRUE(close(state[layer + ".weight"], expected.at(name + (' ' + layer)), 2e-8)) << name;
    EXPECT_TRUE(close(state["head.weight"], make_model()->named_parameters()["head.weight"], 0));
  }
}

TEST_F(References, FakeQuantisationAndFp8RoundAsTorchaoDoes) {
  expect_gradients("qat8", {.qat = {.enabled = true}}, 1e-5);
  expect_gradients("qat4", {.qat = {.enabled = true, .weight_bits = 4}}, 1e-5);
  // fp8's own rounding is ten times as coarse.
  expect_gradients("fp8", {.mixed_precision = PrecisionType::FP8}, 5e-3);
}

TEST_F(References, EachOptimizerStepsAsItsAuthorsDoes) {
  const auto train = [&]<typename Kind>(const std::string& name, std::type_identity<Kind> /*kind*/,
                                        const auto& options, double tolerance) {
    restart({});
    const auto net = make_model();
    auto weights = net->parameters();
    std::erase_if(weights,
                  [](const auto& one) { return std::same_as<Kind, Muon> && one.dim() < 2; });
    Kind own(weights, options);
    const auto [model, optimizer] = accelerator->prepare(net, own);
    for (int step = 0; step < 5; ++step) {
      const at::Tensor loss = model(inputs[step % 3]).sin().mean();
      if (name.ends_with("lomo")) {
        accelerator->lomo_backward(loss);
      } else {
        accelerator->backward(loss);
        optimizer.step();
        net.ptr()->zero_grad();
      }
    }
    optimizer.eval();
    expect_weights(net, name, tolerance);
  };
  using std::type_identity;
  train("muon", type_identity<Muon>(), MuonOptions(0.02), 1e-6);
  train("muon rms", type_identity<Muon>(), MuonOptions(0.02).nesterov(false).match_rms_adamw(true),
        1e-6);
  train("free adamw", type_identity<AdamWScheduleFree>(),
        AdamWScheduleFreeOptions(0.01).weight_decay(0.1).warmup_steps(3).r(0.5), 1e-5);
  train("free sgd", type_identity<SGDScheduleFree>(),
        SGDScheduleFreeOptions(0.5).weight_decay(0.1).warmup_steps(3).r(0.5), 1e-6);
  train("lomo", type_identity<Lomo>(), LomoOptions(0.05).weight_decay(0.1).clip_grad_value(0.01),
        1e-6);
  train("adalomo", type_identity<AdaLomo>(),
        AdaLomoOptions(0.05).weight_decay(0.1).clip_grad_value(0.01), 1e-6);
}

}  // namespace
}  // namespace accel::tests
