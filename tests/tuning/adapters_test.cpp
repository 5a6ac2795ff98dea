// LoRA, with and without quantised weights, against the same sum written out in plain LibTorch.
#include <fstream>
#include <thread>

#include "support/divided.hpp"
#include "support/untouched.hpp"
#include "torch_internals/autograd.hpp"
#include "torch_internals/storage_guard.hpp"
#include "weights/quantized.hpp"

namespace accel::tests {
namespace {

namespace nn = torch::nn;
using enum ShardingStrategy;
using Named = torch::OrderedDict<std::string, at::Tensor>;

// It computes with W + 1.5 B A in place of W, and passes that sum's gradient on by hand.
template <typename Net>
class MergedOracle {
 public:
  MergedOracle(Net net, const Named& start) : net_(std::move(net)) {
    for (const auto& entry : start) values.insert(entry.key(), entry->to(at::kDouble, false, true));
  }

  at::Tensor step(const Batch& batch) {
    for (const auto& weight : net_->named_parameters()) {
      const std::string layer = weight.key().substr(0, weight.key().rfind('.'));
      weight->set_data(values[weight.key()].clone());
      if (weight.key().ends_with(".weight") && values.contains(layer + ".lora_A"))
        weight->detach().addmm_(values[layer + ".lora_B"], values[layer + ".lora_A"], 1, 1.5);
    }
    net_->zero_grad();
    at::Tensor loss = sequence_loss(net_->forward(batch.data), batch.target);
    loss.backward();
    for (const auto& weight : net_->named_parameters()) {
      const std::string layer = weight.key().substr(0, weight.key().rfind('.'));
      if (layer.ends_with("1.norm")) values[weight.key()] -= 0.1 * weight->grad();
      if (!weight.key().ends_with(".weight") || !values.contains(layer + ".lora_A")) continue;
      at::Tensor& a = values[layer + ".lora_A"];
      at::Tensor& b = values[layer + ".lora_B"];
      std::tie(a, b) =
          std::pair(a - (0.15 * b.t().mm(weight->grad())), b - (0.15 * weight->grad().mm(a.t())));
    }
    return loss;
  }

  Named values;

 private:
  Net net_;
};

class Adapters : public UntouchedTest {
 protected:
  Adapters() : folder(accelerator->broadcast_object(own_.path().string())) {}
  ~Adapters() override { accelerator->wait_for_everyone(); }

  static LoraConfig config() {
    return {.r = 2,
            .target_pattern = R"(.*\.(query|qkv|value|out|up|down))",
            .lora_alpha = 3,
            .modules_to_save = {"1.norm"}};
  }
  static std::shared_ptr<TokenModel> make_base(at::ScalarType dtype = at::kDouble) {
    torch::manual_seed(0);
    auto model = decoder()();
    model->to(dtype);
    return model;
  }
  [[nodiscard]] std::vector<Options> every_mesh() const {
    if (ranks == 1) return {{}, {.activation_checkpointing = true}};
    return {{},
            {.sharding_strategy = SHARD_GRAD_OP},
            {.activation_checkpointing = true, .sharding_strategy = FULL_SHARD},
            {.sharding_strategy = FULL_SHARD, .tp_size = 2},
            {.tp_size = ranks / 2, .pp_size = 2},
            {.pp_size = 2, .pipeline_schedule = PipelineSchedule::ZBH1},
            {.cp_size = 2}};
  }

  template <typename Net>
  AssertionResult trains_like_the_sum(const Net& adapted, Net plain, const LoraConfig& lora,
                                      int64_t length, double tolerance = 1e-10) {
    add_lora(adapted, lora);
    std::vector<at::Tensor> trained = adapted->parameters();
    std::erase_if(trained, [](const at::Tensor& weight) { return !weight.requires_grad(); });
    torch::optim::SGD sgd(trained, 0.1);
    const auto [model, optimizer] = accelerator->prepare(adapted, sgd);
    MergedOracle oracle(std::move(plain), accelerator->get_state_dict(model));
    for (int64_t index = 0; index < 3; ++index) {
      Batch all = sequences_at(index, length);
      all = {all.data % tiny_vocabulary, all.target % tiny_vocabulary};
      const auto loss = [](const at::Tensor& logits, const at::Tensor& target) {
        return vocab_parallel_cross_entropy(
            logits, target,
            std::same_as<Net, nn::Sequential> ? tiny_vocabulary : TokenModel::vocabulary);
      };
      accelerator->pipeline_step(model, own_rows(all), loss);
      optimizer.step();
      optimizer.zero_grad();
      oracle.step(all);
    }
    for (const auto& entry : accelerator->get_state_dict(model)) {
      if (auto same = close(entry->to(at::kDouble), oracle.values[entry.key()], tolerance); !same)
        return same << " (" << entry.key() << ")";
    }
    return AssertionResult(true);
  }

  struct Run {
    std::shared_ptr<torch::optim::AdamW> adamw;
    PreparedModel<std::shared_ptr<TokenModel>> model;
    PreparedOptimizer optimizer;
  };
  Run start(const Options& options, std::shared_ptr<TokenModel> base = make_base(),
            const LoraConfig& lora = config()) {
    restart(options);
    net = std::move(base);
    add_lora(net, lora);
    auto adamw = std::make_shared<torch::optim::AdamW>(net->parameters(), 0.02);
    auto [model, optimizer] = accelerator->prepare(net, *adamw);
    return {adamw, model, optimizer};
  }
  void train(const Run& run, int64_t index) {
    accelerator->pipeline_step(run.model, own_rows(sequences_at(index, 8)), sequence_loss);
    run.optimizer.step();
    run.optimizer.zero_grad();
  }
  at::Tensor evaluate(const Run& run) {
    const at::NoGradGuard no_gradients;
    const Batch all = sequences_at(9, 8);
    return accelerator->pipeline_step(run.model, Batch(on_device(all.data), on_device(all.target)),
                                      sequence_loss);
  }
  static at::Tensor evaluate(TokenModel& plain) {
    const Batch all = sequences_at(9, 8);
    return sequence_loss(plain.forward(all.data), all.target);
  }

 private:
  detail::TemporaryFolder own_;

 protected:
  std::filesystem::path folder;
};

TEST_F(Adapters, TrainLikeTheirSumWithTheWeightOnEveryMesh) {
  for (Options options : every_mesh()) {
    for (const auto kind : {Quantization::NO, Quantization::NF4, Quantization::INT8}) {
      options.quantize_frozen = kind;
      restart(options);
      EXPECT_TRUE(trains_like_the_sum(make_base(), make_base(), config(), 8))
          << static_cast<int>(kind);
    }
    options.compile = true;
    restart(options);
    EXPECT_TRUE(trains_like_the_sum(make_base(at::kFloat), make_base(), config(), 8, 1e-5));
    options.mixed_precision = PrecisionType::BF16;
    restart(options);
    EXPECT_TRUE(trains_like_the_sum(make_base(at::kFloat), make_base(), config(), 8, 5e-3));
  }
}

TEST_F(Adapters, TrainOnParallelLayers) {
  ACCEL_REQUIRE_RANKS(2);
  for (const bool splits_sequence : {false, true}) {
    restart({.tp_size = 2, .sequence_parallel = splits_sequence, .pp_size = ranks / 2});
    EXPECT_TRUE(trains_like_the_sum(make_parallel_transformer(true), make_plain_transformer(),
                                    config(), 4));
  }
}

TEST_F(Adapters, SwitchOffSaveAndMergeOnEveryMesh) {
  for (const Options& options : every_mesh()) {
    const Run run = start(options);
    for (int64_t index = 0; index < 3; ++index) {
      {
        const auto off = disable_adapter(run.model);
        EXPECT_TRUE(close(evaluate(run), evaluate(*make_base()), 1e-10));
      }
      train(run, index);
    }
    const at::Tensor trained = evaluate(run);
    EXPECT_FALSE(close(trained, evaluate(*make_base()), 1e-3));
    accelerator->save_adapter(run.model, folder / "adapter");
    accelerator->save_model(run.model, folder / "merged");
    const auto adapted = make_base();
    load_adapter(adapted, folder / "adapter");
    EXPECT_TRUE(close(evaluate(*adapted), trained, 1e-10));
    const auto merged = make_base();
    load_checkpoint_in_model(merged, folder / "merged");
    EXPECT_TRUE(close(evaluate(*merged), trained, 1e-10));
    merge_adapter(run.model);
    EXPECT_EQ(net->parameters().size(), merged->parameters().size());
    EXPECT_TRUE(close(evaluate(run), trained, 1e-10));
  }
}

TEST_F(Adapters, LeaveTheBaseOutOfCheckpointsThatResumeOnAnyMesh) {
  constexpr auto nf4 = Quantization::NF4;
  const auto meshes = every_mesh();
  at::Tensor expected;
  {
    const Run run = start({.quantize_frozen = nf4});
    for (int64_t index = 0; index < std::ssize(meshes); ++index) train(run, index);
    expected = evaluate(run);
  }
  for (int64_t index = 0; Options options : meshes) {
    options.quantize_frozen = nf4;
    if (index % 2 == 1) options.state_dict_type = StateDictType::SHARDED_STATE_DICT;
    const Run run = start(options);
    if (index > 0) accelerator->load_state(folder / "checkpoint");
    train(run, index++);
    accelerator->save_state(folder / "checkpoint");
    EXPECT_TRUE(contains(read_file(folder / "checkpoint/accel_manifest.json"), {"\"version\": 2"}));
    if (index == std::ssize(meshes)) {
      EXPECT_TRUE(close(evaluate(run), expected, 1e-9));
    }
  }
  EXPECT_EQ(load_checkpoint_in_model(make_base(), folder / "checkpoint", {.strict = false})
                .missing_keys.size(),
            make_base()->parameters().size() - 2);
  const Run run = start({});
  EXPECT_TRUE(refuses([&] { accelerator->load_state(folder / "checkpoint"); },
                      {"trained on other ones", "blocks.0.down.weight", "quantize_frozen"}));
}

TEST_F(Adapters, KeepFrozenWeightsThatTheRunHasChangedOrThatTheOptionAsksFor) {
  at::Tensor expected;
  {
    const Run run = start({});
    train(run, 0);
    net->named_parameters()["positions"].mul_(0.5);
    accelerator->save_state(folder / "first");
    expected = evaluate(run);
  }
  for (const auto& [from, to] : {std::pair("first", "second"), {"second", "third"}}) {
    const Run run = start({.save_frozen_weights = to == std::string("third")});
    accelerator->load_state(folder / from);
    EXPECT_TRUE(close(evaluate(run), expected, 1e-12));
    accelerator->save_state(folder / to);
  }
  EXPECT_TRUE(contains(read_file(folder / "third/accel_manifest.json"), {"\"version\": 1"}));
}

TEST_F(Adapters, ACheckpointOfVersion2Opens) {
  const auto make = [] {
    nn::Sequential layers(nn::Linear(4, 3));
    for (const at::Tensor& weight : layers->parameters())
      weight.detach().copy_(at::arange(weight.numel()).view_as(weight));
    add_lora(layers, {.r = 2, .target_modules = {"0"}});
    return layers;
  };
  const auto layers = make();
  torch::optim::AdamW adamw(layers->parameters());
  const auto [model, optimizer] = accelerator->prepare(layers, adamw);
  errors_of(
      [&] { accelerator->load_state(PROJECT_FOLDER "/tests/checkpoint/fixtures/v2_adapter"); });
  for (const at::Tensor& weight : layers->parameters())
    EXPECT_EQ(numbers_of(weight.flatten().to(at::kLong)), count_to(weight.numel()));
  EXPECT_EQ(adamw.state().size(), 2U);
}

TEST_F(Adapters, DropOutTheirInputOnlyInTrainingAndAlikeOnRanksThatShareAModel) {
  LoraConfig lora = config();
  lora.lora_dropout = 0.5;
  for (const Options& options : every_mesh()) {
    const Run run = start(options, make_base(), lora);
    for (int64_t index = 0; index < 2; ++index) train(run, index);
    const at::Tensor noisy = evaluate(run);
    EXPECT_FALSE(close(evaluate(run), noisy, 1e-9));
    if (accelerator->state().mesh.data_size() == 1) {
      EXPECT_TRUE(same_on_all_ranks(noisy));
    }
    net->eval();
    EXPECT_TRUE(close(evaluate(run), evaluate(run), 0));
  }
}

TEST_F(Adapters, ActOnAnyThreadAndInSecondDerivatives) {
  auto layers = nn::Sequential(nn::Linear(6, 6), nn::Tanh());
  layers->to(at::kDouble);
  const at::Tensor weight = layers->parameters()[0];
  add_lora(layers, {.r = 2, .target_modules = {"0"}, .lora_alpha = 2});
  const auto named = layers->named_parameters();
  named["0.lora_B"].detach().normal_();
  const at::Tensor x = at::randn({5, 6}, at::kDouble).requires_grad_();
  const auto penalty_gradient = [&](const at::Tensor& y) {
    const at::Tensor slope = torch::autograd::grad({y.sum()}, {x}, {}, true, true)[0];
    return torch::autograd::grad({slope.square().sum()}, {named["0.lora_A"]})[0];
  };
  const at::Tensor sum = weight + named["0.lora_B"].mm(named["0.lora_A"]);
  const at::Tensor expected = at::linear(x, sum, named["0.bias"]).tanh();
  at::Tensor actual;
  std::jthread([&] { actual = layers->forward(x); }).join();
  EXPECT_TRUE(close(actual, expected));
  EXPECT_TRUE(close(penalty_gradient(actual), penalty_gradient(expected)));
}

TEST_F(Adapters, KeepQuantisedLayersInFewBitsAlsoForBackward) {
  for (const auto precision : {PrecisionType::NO, PrecisionType::BF16}) {
    restart({.mixed_precision = precision, .quantize_frozen = Quantization::NF4});
    const auto layers = [] {
      const auto deferred = init_empty_weights();
      return nn::Sequential(nn::Linear(128, 128), nn::Linear(128, 128), nn::Linear(128, 2));
    }();
    add_lora(layers, {.target_modules = {"0"}});
    const auto model = accelerator->prepare(layers);
    const at::Tensor weight = layers->named_parameters()["1.weight"];
    EXPECT_LT(6 * detail::quantized_bytes(weight), 4 * weight.numel());
    const detail::SavedTensorScope watching([&](const at::Tensor& tensor) {
      EXPECT_TRUE(tensor.numel() < weight.numel() || detail::guard_of(tensor));
      return [held = tensor.tensor_data()] { return held; };
    });
    accelerator->backward(model(on_device(at::ones({2, 128}))).sum());
    weight.requires_grad_();
    EXPECT_TRUE(refuses([&] { accelerator->backward(model(on_device(at::ones({2, 128}))).sum()); },
                        {"1.weight cannot be trained"}));
  }
}

TEST_F(Adapters, NameWhatIsWrongAndChangeNothing) {
  net = make_base();
  const auto refused = [&](const LoraConfig& lora, Fragments fragments) {
    return refuses([&] { add_lora(net, lora); }, fragments);
  };
  EXPECT_TRUE(refused({.target_modules = {"q_proj"}}, {"none of", "key, out, query"}));
  EXPECT_TRUE(refused({.target_modules = {"query", "table"}}, {"targets table", "only linear"}));
  EXPECT_TRUE(refused({.target_pattern = "(query"}, {"no regular expression"}));
  EXPECT_TRUE(refused({.r = 0, .target_modules = {"query"}}, {"the rank 0"}));
  const auto donor = make_base();
  add_lora(donor, {.target_modules = {"query"}});
  accelerator->save_adapter(donor, folder / "adapter");
  const detail::TemporaryFolder copy;
  std::filesystem::copy(folder / "adapter", copy.path());
  const auto refused_file = [&](const std::string& entries, Fragments fragments) {
    std::ofstream(copy.path() / "adapter_config.json")
        << R"({"target_modules": ["query"], )" << entries << '}';
    return refuses([&] { load_adapter(net, copy.path()); }, fragments);
  };
  EXPECT_TRUE(refused_file(R"("use_dora": true)", {"use_dora", "lacks"}));
  EXPECT_TRUE(refused_file(R"("init_lora_weights": "pissa")", {"init_lora_weights"}));
  EXPECT_TRUE(refused_file(R"("layers_to_transform": 0)", {"layers_to_transform"}));
  EXPECT_TRUE(refused_file(R"("r": 4)", {"blocks.0.query.lora_A.weight", "[4, 12]"}));
  EXPECT_TRUE(refused_file(R"("lora_alpha": "big")", {"lora_alpha"}));
  EXPECT_TRUE(std::ranges::all_of(net->parameters(), &at::Tensor::requires_grad));
  EXPECT_TRUE(refuses([&] { add_lora(donor, config()); }, {"an adapter already"}));
  const auto model = accelerator->prepare(net);
  EXPECT_TRUE(refused(config(), {"before prepare()"}));
}

}  // namespace
}  // namespace accel::tests
