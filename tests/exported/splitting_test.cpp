// Exported models under each kind of model parallelism and recomputation, against what PyTorch has
// computed in one process.
#include <set>

#include "support/checks.hpp"
#include "torch_internals/autograd.hpp"

namespace accel::tests {
namespace {

using enum ShardingStrategy;
using Names = std::vector<std::string>;

class Splitting : public RankTest {
 protected:
  using Inputs = torch::data::Example<std::vector<at::Tensor>, at::Tensor>;

  void SetUp() override {
    const std::string finds = "import importlib.util as u; assert u.find_spec('transformers')";
    if (testing::run({"sh", "-c", "python3 -c \"$0\"", finds}).exit_code != 0)
      GTEST_SKIP() << "needs transformers";
    static const auto own = rank == 0 ? std::make_unique<detail::TemporaryFolder>() : nullptr;
    folder = accelerator->broadcast_object(own ? own->path().string() : "");
    make({"grouped_llama", "qwen3", "phi3", "gpt2", "resnet"});
  }

  void make(Names names) {
    std::erase_if(names, [&](const auto& name) { return exists(folder / (name + ".pt")); });
    if (rank == 0 && !names.empty()) {
      names.insert(names.begin(),
                   {"python3", PROJECT_FOLDER "/tests/exported/architectures.py", "--no-dropout"});
      EXPECT_TRUE(succeeded(
          testing::run(names, {.timeout = std::chrono::minutes(8), .directory = folder})));
    }
    accelerator->wait_for_everyone();
  }

  void open(const std::string& name, const Options& options) {
    restart(options);
    const auto second = folder / (name + "_eval.pt2");
    net = ExportedModel(folder / (name + ".pt2"), {.eval_program = exists(second) ? second : ""});
    const std::string bytes = read_file(folder / (name + ".pt"));
    expected.clear();
    for (const auto& entry :
         torch::pickle_load({bytes.begin(), bytes.end()}).toListRef()[0].toGenericDict())
      expected[entry.key().toStringRef()] = entry.value().toTensor();
    batch = {{}, on_device(at::zeros({4}))};
    for (const std::string& input : net->input_names())
      batch.data.push_back(on_device(expected.at("input " + input)));
  }

  // The mean over micro-batches of this is the sum over the batch.
  static at::Tensor loss_of(const at::Tensor& output, const at::Tensor& target) {
    return output.sin().sum() * 4 / target.size(0);
  }

  // All data-parallel ranks have the same batch, and a step at the rate 1 takes off the gradient.
  void expect_like_pytorch(const std::string& name, const Options& options,
                           double tolerance = 2e-5) {
    SCOPED_TRACE(name);
    open(name, options);
    std::map<std::string, at::Tensor> before;
    for (const auto& weight : net->named_parameters())
      before[weight.key()] = weight->detach().clone();
    torch::optim::SGD sgd(net->parameters(), 1);
    const auto [model, optimizer] = accelerator->prepare(net, sgd);
    const auto expect_near = [&](const at::Tensor& actual, const at::Tensor& right,
                                 const std::string& what) {
      EXPECT_TRUE(
          close(actual, right, tolerance * std::max(right.abs().max().item<double>(), 10.0)))
          << what;
    };
    expect_near(accelerator->pipeline_step(model, batch, loss_of),
                expected.at("output 0").sin().sum(), "loss");
    {
      const at::NoGradGuard no_gradients;
      net->eval();
      expect_near(accelerator->pipeline_step(model, batch, loss_of),
                  expected.at("evaluated").sin().sum(), "evaluated");
    }
    optimizer.step();
    for (const auto& entry : accelerator->get_state_dict(model)) {
      const std::string& key = entry.key();
      if (expected.contains("gradient " + key))
        expect_near(before.at(key) - entry->cpu(), expected.at("gradient " + key), key);
      if (expected.contains("buffer " + key))
        expect_near(*entry, expected.at("buffer " + key), key);
    }
  }

  [[nodiscard]] Numbers sizes_of(const std::string& weight) const {
    return net->named_parameters()[weight].sizes().vec();
  }

  static int count_nodes(const at::Tensor& result, std::string_view name) {
    std::set<const void*> seen;
    int count = 0;
    const auto visit = [&](const auto& self, const auto& node) -> void {
      if (!node || !seen.insert(node.get()).second) return;
      count += node->name().find(name) != std::string::npos ? 1 : 0;
      for (const auto& edge : node->next_edges()) self(self, edge.function);
    };
    visit(visit, result.grad_fn());
    return count;
  }

  std::filesystem::path folder;
  ExportedModel net = nullptr;
  std::map<std::string, at::Tensor> expected;
  Inputs batch;
};

TEST_F(Splitting, CutsHeadsGatedLayersAndTheVocabulary) {
  expect_like_pytorch("qwen3", {.tp_size = 2});
  EXPECT_EQ(sizes_of("model.embed_tokens.weight"), (Numbers{19, 16}));
  EXPECT_EQ(sizes_of("model.layers.1.self_attn.k_proj.weight"), (Numbers{6, 16}));
  EXPECT_EQ(sizes_of("model.layers.1.self_attn.o_proj.weight"), (Numbers{16, 12}));
  EXPECT_EQ(sizes_of("model.layers.0.mlp.gate_proj.weight"), (Numbers{12, 16}));
  expect_like_pytorch("phi3", {.tp_size = 2});
  EXPECT_EQ(sizes_of("model.layers.0.self_attn.qkv_proj.weight"), (Numbers{16, 16}));
  EXPECT_EQ(sizes_of("lm_head.weight"), (Numbers{19, 16}));
  expect_like_pytorch("gpt2", {.tp_size = 2, .compile = true});
  EXPECT_EQ(sizes_of("transformer.h.0.attn.c_attn.weight"), (Numbers{16, 24}));
  EXPECT_EQ(sizes_of("transformer.wte.weight"), (Numbers{37, 16}));
}

TEST_F(Splitting, NeedsTwoSumsEachWayInALlamaBlockAndNoneForWholeWeights) {
  open("grouped_llama", {.tp_size = 2});
  const auto model = accelerator->prepare(net);
  EXPECT_EQ(count_nodes(model(batch.data), "Exchange"), 2 * (2 + 2));
  EXPECT_TRUE(
      refuses([&] { torch::save(net, (folder / "slices.pt").string()); }, {"one rank's slices"}));
  accelerator->summon_full_params(model, [&] {
    if (rank == 0) {
      EXPECT_TRUE(close(net(batch.data), expected.at("output 0"), 1e-5));
    }
  });
}

TEST_F(Splitting, FollowsATensorPlanAndPrintsIt) {
  ::testing::internal::CaptureStdout();
  expect_like_pytorch("grouped_llama",
                      {.tp_size = 2,
                       .tp_plan = Names{"layers.*.self_attn.k_proj=replicate", "down_proj=colwise",
                                        "layers.1.mlp.up_proj = rowwise"},
                       .print_plan = true});
  const std::string printed = ::testing::internal::GetCapturedStdout();
  EXPECT_EQ(sizes_of("model.layers.0.self_attn.q_proj.weight"), (Numbers{8, 16}));
  EXPECT_EQ(sizes_of("model.layers.0.mlp.down_proj.weight"), (Numbers{8, 24}));
  EXPECT_EQ(sizes_of("model.layers.1.mlp.up_proj.weight"), (Numbers{24, 8}));
  if (rank > 0) return;
  EXPECT_TRUE(contains(
      printed, {"model.layers.*.self_attn.k_proj.weight (2 of them): whole, since tp_plan says so",
                "lm_head.weight: whole, since tp_size does not divide 37",
                "model.layers.1.mlp.up_proj.weight: cut along dim 1, from [24, 16] to [24, 8]",
                "each rank holds"}));
}

TEST_F(Splitting, NamesWhatIsWrongWithAPlan) {
  const auto refused = [&](const char* name, const Options& options, Fragments fragments) {
    return refuses([&] { expect_like_pytorch(name, options); }, fragments);
  };
  EXPECT_TRUE(refused("gpt2", {.tp_size = 2, .tp_plan = Names{"c_fc=sideways"}},
                      {"'c_fc=sideways'", "NAME=colwise"}));
  EXPECT_TRUE(refused("gpt2", {.tp_size = 2, .tp_plan = Names{"q_proj=colwise"}},
                      {"tp_plan names q_proj"}));
  EXPECT_TRUE(refused("gpt2", {.tp_size = 2, .tp_plan = Names{"lm_head=colwise"}},
                      {"cannot cut lm_head", "37 outputs"}));
  EXPECT_TRUE(refused("resnet", {.tp_size = 2}, {"no prepared model has a layer to split"}));
  EXPECT_TRUE(refused("gpt2", {.pp_size = 2, .pp_split_points = Names{"h.0", "h.1"}},
                      {"2 names, but 2 stages need 1"}));
  EXPECT_TRUE(refused("gpt2", {.pp_size = 2, .pp_split_points = Names{"mlp"}},
                      {"transformer.h.0.mlp, transformer.h.1.mlp"}));
  EXPECT_TRUE(refused("gpt2", {.pp_size = 2, .pp_split_points = Names{"h.9"}},
                      {"pp_split_points names h.9"}));
  EXPECT_TRUE(refused("gpt2",
                      {.pp_size = 2, .vpp_size = 2, .pp_split_points = Names{"h.1", "h.0", "ln_f"}},
                      {"cannot begin at transformer.h.0"}));
  EXPECT_TRUE(
      refused("gpt2", {.recompute_modules = Names{"block"}}, {"recompute_modules names block"}));
}

TEST_F(Splitting, PassesMasksSizesAndTiedWeightsBetweenStages) {
  for (const char* name : {"qwen3", "gpt2"}) {
    expect_like_pytorch(name, {.pp_size = 2, .num_micro_batches = 3});
    expect_like_pytorch(name, {.pp_size = 2, .vpp_size = 2, .compile = true});
  }
  expect_like_pytorch("resnet", {.sync_batch_norm = false, .pp_size = 2, .num_micro_batches = 1},
                      1e-4);
  expect_like_pytorch("gpt2", {.pp_size = 2, .pp_split_points = Names{"h.1.mlp.act"}});
  const bool is_first = accelerator->state().mesh.coordinate(Axis::Pipeline) == 0;
  const auto read = [&] {
    static_cast<void>(net->named_parameters()["transformer.h.1.mlp.c_fc.weight"].sum());
  };
  if (is_first) return read();
  EXPECT_TRUE(refuses(read, {"stage"}));
}

TEST_F(Splitting, DividesTheSequence) {
  for (const char* name : {"qwen3", "gpt2"}) {
    expect_like_pytorch(name, {.cp_size = 2});
    expect_like_pytorch(name, {.activation_checkpointing = true, .compile = true, .sp_size = 2});
    expect_like_pytorch(name, {.tp_size = ranks / 2, .cp_size = 2});
    expect_like_pytorch(name, {.pp_size = ranks / 2, .sp_size = 2});
  }
}

TEST_F(Splitting, RecomputesRepeatedBlocksOnlyIfAsked) {
  const auto count_saved = [&](const Options& options) {
    open("grouped_llama", options);
    const auto model = accelerator->prepare(net);
    int saved = 0;
    const detail::SavedTensorScope counting([&](const at::Tensor& tensor) {
      ++saved;
      return [held = tensor.tensor_data()] { return held; };
    });
    static_cast<void>(model(batch.data));
    return saved;
  };
  const int plain = count_saved({});
  const int with_mlps = count_saved({.recompute_modules = Names{"layers.*.mlp"}});
  EXPECT_LT(with_mlps, plain);
  EXPECT_LT(count_saved({.activation_checkpointing = true}), with_mlps / 2);
  EXPECT_EQ(count_saved({.activation_checkpointing = false, .recompute_modules = Names{"mlp"}}),
            plain);
  expect_like_pytorch("qwen3", {.activation_checkpointing = true, .sharding_strategy = FULL_SHARD});
  expect_like_pytorch("resnet",
                      {.activation_checkpointing = true, .sync_batch_norm = false, .compile = true},
                      1e-4);
}

TEST_F(Splitting, CombinesWithShardingRecomputationAndMixedPrecision) {
  for (Options options : {Options{.tp_size = 2}, Options{.pp_size = 2},
                          Options{.tp_size = 2, .pp_size = ranks / 2}}) {
    options.activation_checkpointing = true;
    options.sharding_strategy = FULL_SHARD;
    expect_like_pytorch("qwen3", options);
    options.mixed_precision = PrecisionType::BF16;
    for (const auto level : {AmpLevel::O1, AmpLevel::O2}) {
      options.amp_level = level;
      expect_like_pytorch("qwen3", options, 0.05);
    }
  }
}

TEST_F(Splitting, LoadsACheckpointOnAnotherMesh) {
  at::Tensor saved;
  const std::string name = "transformer.h.1.attn.c_attn.weight";
  for (const Options& options :
       {Options{.state_dict_type = StateDictType::SHARDED_STATE_DICT, .tp_size = 2},
        Options{.pp_size = 2}, Options{}}) {
    open("gpt2", options);
    torch::optim::AdamW adamw(net->parameters());
    const auto [model, optimizer] = accelerator->prepare(net, adamw);
    if (saved.defined()) {
      accelerator->load_state(folder / "checkpoint");
      EXPECT_TRUE(close(accelerator->get_state_dict(model)[name], saved, 0));
    }
    accelerator->pipeline_step(model, batch, loss_of);
    optimizer.step();
    accelerator->save_state(folder / "checkpoint");
    saved = accelerator->get_state_dict(model)[name].clone();
  }
}

TEST_F(Splitting, MatchesPyTorchOnManyArchitectures) {
  ACCEL_REQUIRE_SLOW();
  const Names with_layers{"llama",   "phi3", "albert", "gemma2",  "gpt_neox", "mixtral", "bert",
                          "deberta", "t5",   "bart",   "whisper", "vit",      "convnext"};
  make(with_layers);
  make({"unet", "recurrent"});
  for (const std::string& name : with_layers)
    expect_like_pytorch(name,
                        {.activation_checkpointing = true, .tp_size = 2, .pp_size = ranks / 2});
  for (const std::string& name : with_layers) {
    if (name == "convnext") continue;
    expect_like_pytorch(name, {.tp_size = ranks / 2, .cp_size = 2});
    expect_like_pytorch(name, {.activation_checkpointing = true, .sp_size = 2});
  }
  expect_like_pytorch("t5", {.tp_size = 2});
  EXPECT_EQ(sizes_of("decoder.block.1.layer.0.SelfAttention.q.weight"), (Numbers{8, 16}));
  for (const Names& names : {with_layers, Names{"unet", "recurrent"}}) {
    for (const std::string& name : names)
      expect_like_pytorch(name, {.activation_checkpointing = true, .pp_size = 2, .compile = true});
  }
}

}  // namespace
}  // namespace accel::tests
