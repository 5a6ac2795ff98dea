// C++ and TorchScript models that know nothing of accel, split by options alone.
#include <torch/script.h>

#include "support/untouched.hpp"
#include "torch_internals/autograd.hpp"

namespace accel::tests {
namespace {

namespace nn = torch::nn;
using enum ShardingStrategy;
using Names = std::vector<std::string>;

class Traced : public UntouchedTest {
 protected:
  /// Each calls forward() once for a batch.
  static std::vector<Options> every_pass() {
    return {{.tp_size = 2},
            {.cp_size = 2},
            {.activation_checkpointing = true},
            {.pp_size = 2, .num_micro_batches = 1}};
  }

  int count_saved(const Options& options, const MakeModel& make = decoder()) {
    restart(options);
    const auto model = accelerator->prepare(make());
    int saved = 0;
    const detail::SavedTensorScope counting([&](const at::Tensor& tensor) {
      ++saved;
      return [held = tensor.tensor_data()] { return held; };
    });
    static_cast<void>(model(on_device(sequences_at(0, 8).data)));
    return saved;
  }
};

TEST_F(Traced, CutsGroupedHeadsGatedLayersAndTheVocabulary) {
  EXPECT_TRUE(trains_like_one_process({.tp_size = 2}));
  EXPECT_EQ(sizes_of("table.weight"), (Numbers{7, 12}));
  EXPECT_EQ(sizes_of("blocks.0.key.weight"), (Numbers{3, 12}));
  EXPECT_EQ(sizes_of("blocks.1.out.weight"), (Numbers{12, 6}));
  EXPECT_EQ(sizes_of("blocks.3.gate.weight"), (Numbers{8, 12}));
  EXPECT_TRUE(
      trains_like_one_process({.tp_size = 2}, decoder({.key_heads = 4, .is_written_out = true})));
  EXPECT_EQ(sizes_of("blocks.0.query.weight"), (Numbers{6, 12}));
}

struct WithLoss : Decoder {
  at::Tensor forward(const at::Tensor& tokens) override {
    const auto targets = tokens.roll(1, 1).flatten();
    return nn::functional::cross_entropy(
        Decoder::forward(tokens).flatten(0, 1), targets,
        nn::functional::CrossEntropyFuncOptions().ignore_index(3).label_smoothing(0.1));
  }
};

TEST_F(Traced, GathersNoLogitsForALossInsideTheModel) {
  const auto train = [&](const Options& options) {
    restart(options);
    torch::manual_seed(0);
    net = std::make_shared<WithLoss>();
    const auto model = accelerator->prepare(net);
    bool has_whole_logits = false;
    const detail::SavedTensorScope watching([&](const at::Tensor& tensor) {
      has_whole_logits = has_whole_logits || tensor.sizes() == at::IntArrayRef{64, 14};
      return [held = tensor.tensor_data()] { return held; };
    });
    accelerator->backward(model(on_device(sequences_at(0, 8).data)));
    return has_whole_logits;
  };
  torch::manual_seed(0);
  WithLoss plain;
  plain.forward(sequences_at(0, 8).data).backward();
  for (const bool cuts : {true, false}) {
    EXPECT_EQ(train({.tp_size = 2, .vocab_parallel_loss = cuts}), !cuts);
    EXPECT_TRUE(close(net->parameters()[0].grad(), plain.positions.grad(), 1e-5));
  }
}

TEST_F(Traced, KeepsWholeWhatItCannotCutOrAPlanNames) {
  EXPECT_TRUE(trains_like_one_process({.tp_size = 2, .tp_plan = Names{"blocks.2.down=replicate"}},
                                      decoder({.heads = 3, .key_heads = 3})));
  EXPECT_EQ(sizes_of("blocks.0.query.weight"), (Numbers{9, 12}));
  EXPECT_EQ(sizes_of("blocks.2.down.weight"), (Numbers{12, 16}));
  EXPECT_EQ(sizes_of("blocks.1.down.weight"), (Numbers{12, 8}));
}

TEST_F(Traced, PassesASkipConnectionAndATiedWeightThroughEverySchedule) {
  using enum PipelineSchedule;
  for (const auto schedule : {FThenB, OneFOneB, Eager1F1B, ZBH1, VPP, ZBVPP}) {
    EXPECT_TRUE(trains_like_one_process({.pp_size = 2,
                                         .vpp_size = schedule == VPP || schedule == ZBVPP ? 2 : 1,
                                         .pipeline_schedule = schedule,
                                         .num_micro_batches = 3}))
        << static_cast<int>(schedule);
  }
  EXPECT_TRUE(trains_like_one_process({.pp_size = 2, .pp_split_points = Names{"blocks.0.down"}}));
  const auto read = [&] { static_cast<void>(net->named_parameters()["blocks.0.up.weight"].sum()); };
  if (accelerator->state().mesh.coordinate(Axis::Pipeline) == 0) return read();
  EXPECT_TRUE(refuses(read, {"stage"}));
}

TEST_F(Traced, FollowsBranchesOnTheModeOnACounterAndOnTheShape) {
  const auto make = decoder({}, [](Decoder& model, at::Tensor x) {
    if (model.is_training()) x = x * (1 + (0.1 * static_cast<double>(model.calls)));
    if (model.calls % 3 == 0) x = x.sin();
    return x.size(1) > 8 ? model.blocks->at<DecoderBlock>(1).forward(x) : x;
  });
  for (const Options& options : every_pass())
    EXPECT_TRUE(trains_like_one_process(options, make, {8, 8, 11, 5, 8}));
}

// The value is the same for each data-parallel rank's rows, and flips with each update.
at::Tensor branch_on_value(Decoder& model, const at::Tensor& x) {
  const auto weight = model.positions[0][0].item<double>();
  return std::fmod(std::abs(weight) * 1e4, 2) < 1 ? x.cos() : x * weight;
}

TEST_F(Traced, FollowsABranchOnAValueOrSaysWhyNot) {
  const Numbers lengths(6, 8);
  const auto make = decoder({}, branch_on_value);
  EXPECT_TRUE(trains_like_one_process({.tp_size = 2}, make, lengths));
  EXPECT_EQ(sizes_of("blocks.3.up.weight"), (Numbers{8, 12}));
  EXPECT_TRUE(trains_like_one_process({.cp_size = 2}, make, lengths));
  const std::string warnings = errors_of([&] {
    EXPECT_TRUE(trains_like_one_process({.activation_checkpointing = true}, make, lengths));
  });
  EXPECT_EQ(warnings.find("traced") != std::string::npos, rank == 0) << warnings;
  EXPECT_EQ(warnings.find("traced"), warnings.rfind("traced")) << warnings;
  EXPECT_TRUE(rank > 0 || contains(warnings, {"without activation_checkpointing", "aten::item"}));
  EXPECT_TRUE(refuses([&] { static_cast<void>(trains_like_one_process({.pp_size = 2}, make)); },
                      {"pp_size cannot cut", "aten::item"}));
}

struct Tripled : torch::autograd::Function<Tripled> {
  static at::Tensor forward(torch::autograd::AutogradContext* /*context*/, const at::Tensor& x) {
    return x.clone();
  }
  static Weights backward(torch::autograd::AutogradContext* /*context*/, const Weights& gradients) {
    return {gradients[0] * 3};
  }
};

TEST_F(Traced, KeepsWhatAModelDoesWithAutogradAndWithMemory) {
  const std::map<std::string, std::function<at::Tensor(at::Tensor)>> cases{
      {"function", [](const at::Tensor& x) { return Tripled::apply(x); }},
      {"hook",
       [](at::Tensor x) {
         if (x.requires_grad()) x.register_hook([](const at::Tensor& given) { return -given; });
         return x;
       }},
      {"late hook",
       [](const at::Tensor& x) {
         const at::Tensor inner = x.tanh();
         const at::Tensor used = inner.sin();
         if (inner.requires_grad())
           inner.register_hook([](const at::Tensor& given) { return given.abs(); });
         return used;
       }},
      {"derivative",
       [](at::Tensor x) {
         const at::AutoGradMode gradients(true);
         if (!x.requires_grad()) x = x.detach().requires_grad_();
         const at::Tensor energy = Tripled::apply(x.sin()).square().sum();
         return x + torch::autograd::grad({energy}, {x}, {}, /*retain_graph=*/true)[0];
       }},
      {"detach", [](const at::Tensor& x) { return x + (x.sin() - x).detach(); }},
      {"no gradients",
       [](const at::Tensor& x) {
         const at::Tensor scale = [&] {
           const at::NoGradGuard constant;
           return x.abs().amax(-1, true);
         }();
         return x / scale;
       }},
      {"write to a view",
       [](at::Tensor x) {
         x = x.clone();
         x.narrow(1, 1, 2).mul_(0.5);
         x.index_put_({"...", 0}, 1);
         return x;
       }},
      {"write to a new tensor",
       [](const at::Tensor& x) {
         const at::Tensor shifted = at::zeros(x.sizes(), x.options());
         shifted.slice(1, 1).copy_(x.slice(1, 0, -1));
         return x + shifted;
       }},
      {"shape from values",
       [](const at::Tensor& x) {
         const at::Tensor chosen = x.select(2, 0) > 0;
         return x.index_put({chosen}, x.index({chosen}).tanh());
       }},
      {"pointer", [](const at::Tensor& x) {
         const at::Tensor copy = x.detach().cpu().contiguous();
         return x * at::from_blob(copy.data_ptr(), copy.sizes(), copy.options()).cos().to(x);
       }}};
  for (const auto& [name, change] : cases) {
    const auto make =
        decoder({}, [step = change](Decoder& /*model*/, const at::Tensor& x) { return step(x); });
    for (const Options& options : every_pass()) {
      try {
        EXPECT_TRUE(trains_like_one_process(options, make, {8, 8})) << name;
      } catch (const Error& error) {
        EXPECT_TRUE(options.pp_size > 1 && contains(error.what(), {"pp_size cannot cut"}))
            << name << ": " << error.what();
      }
    }
  }
}

TEST_F(Traced, GivesValuesAndGradientsToTensorsThatTheModelKeeps) {
  at::Tensor kept;
  const auto make = decoder({}, [&](Decoder& /*model*/, const at::Tensor& x) { return kept = x; });
  const at::Tensor tokens = sequences_at(0, 8).data;
  torch::manual_seed(0);
  const auto plain = make();
  const at::Tensor plain_output = plain->forward(tokens);
  const at::Tensor expected = kept;
  expected.retain_grad();
  (plain_output.mean() + kept.square().mean()).backward();
  for (const Options& options : {Options{.tp_size = 2}, Options{.cp_size = 2}}) {
    restart(options);
    torch::manual_seed(0);
    net = make();
    const auto model = accelerator->prepare(net);
    const at::Tensor output = model(on_device(tokens));
    EXPECT_TRUE(close(kept, expected, 1e-5));
    kept.retain_grad();
    accelerator->backward(output.mean() + kept.square().mean());
    EXPECT_TRUE(close(kept.grad(), expected.grad(), 1e-6));
    EXPECT_TRUE(close(net->parameters()[0].grad(), plain->parameters()[0].grad(), 1e-5));
  }
}

struct BuiltIn : TokenModel {
  at::Tensor forward(const at::Tensor& tokens) override {
    const at::Tensor x = mixer(table(tokens).transpose(1, 2)).permute({2, 0, 1});
    return head(encoder(std::get<0>(recurrent(x)))).transpose(0, 1);
  }

  nn::Embedding table = register_module("table", nn::Embedding(vocabulary, width));
  nn::Conv1d mixer =
      register_module("mixer", nn::Conv1d(nn::Conv1dOptions(width, width, 3).padding(1)));
  nn::RNN recurrent = register_module("recurrent", nn::RNN(width, width));
  nn::TransformerEncoder encoder = register_module(
      "encoder",
      nn::TransformerEncoder(nn::TransformerEncoderOptions(
          nn::TransformerEncoderLayerOptions(width, 2).dim_feedforward(16).dropout(0), 2)));
  nn::Linear head = register_module("head", nn::Linear(width, vocabulary));
};

TEST_F(Traced, SplitsLibTorchsOwnTransformer) {
  const auto make = [] { return std::make_shared<BuiltIn>(); };
  for (const Options& options : every_pass()) EXPECT_TRUE(trains_like_one_process(options, make));
  EXPECT_TRUE(trains_like_one_process({.tp_size = 2}, make));
  EXPECT_EQ(sizes_of("encoder.layers.1.linear1.weight"), (Numbers{8, 12}));
  EXPECT_EQ(sizes_of("encoder.layers.1.self_attn.in_proj_weight"), (Numbers{18, 12}));
}

struct WithStandardisedInput : Decoder {
  at::Tensor forward(const at::Tensor& tokens) override {
    if (!is_training()) return Decoder::forward(tokens);
    const at::Tensor scale = nn::functional::batch_norm(
        tokens.to(at::kDouble), {}, {}, nn::functional::BatchNormFuncOptions().training(true));
    return Decoder::forward(tokens) * scale.unsqueeze(-1);
  }
};

TEST_F(Traced, SynchronisesABatchNormThatComesFromNoWeight) {
  const auto make = [] { return std::make_shared<WithStandardisedInput>(); };
  for (const Options& options : {Options{.activation_checkpointing = true}, Options{.tp_size = 2}})
    EXPECT_TRUE(trains_like_one_process(options, make));
}

torch::jit::Module make_script() {
  torch::manual_seed(0);
  torch::jit::Module script("Mlp");
  for (const auto& [name, sizes] :
       {std::pair("up", Numbers{8, 6}), std::pair("down", Numbers{3, 8})}) {
    torch::jit::Module layer(std::string("Linear_") + name);
    layer.register_parameter("weight", at::randn(sizes, at::kDouble).requires_grad_(), false);
    layer.define("def forward(self, x):\n  return torch.linear(x, self.weight)\n");
    script.register_module(name, layer);
  }
  script.define("def forward(self, x):\n  return self.down.forward(self.up.forward(x).tanh())\n");
  return script;
}

TEST_F(Traced, SplitsATorchScriptModule) {
  const Batch batch = batch_at({});
  torch::jit::Module plain = make_script();
  plain.to(device());
  at::mse_loss(plain.forward({batch.data}).toTensor(), batch.target).backward();
  for (const Options& options : {Options{.tp_size = 2}, Options{.pp_size = 2}}) {
    restart(options);
    const torch::jit::Module script = make_script();
    Weights weights;
    for (const at::Tensor& weight : script.parameters()) weights.push_back(weight);
    torch::optim::SGD sgd(weights, 1);
    const auto [model, optimizer] = accelerator->prepare(script, sgd);
    accelerator->pipeline_step(model, batch,
                               [](const at::Tensor& output, const at::Tensor& target) {
                                 return at::mse_loss(output, target);
                               });
    optimizer.step();
    const auto state = accelerator->get_state_dict(model);
    for (const auto& [name, weight] : plain.named_parameters())
      EXPECT_TRUE(close(state[name], weight - weight.grad())) << name;
  }
}

TEST_F(Traced, RecomputesRepeatedBlocksOnlyIfAsked) {
  const int plain = count_saved({});
  const int with_one = count_saved({.recompute_modules = Names{"blocks.1"}});
  EXPECT_LT(with_one, plain);
  EXPECT_LT(count_saved({.activation_checkpointing = true}), with_one / 3);
  const auto with_own_names = [] {
    auto model = std::make_shared<Decoder>();
    model->unregister_module("blocks");
    for (size_t index = 0; index < model->blocks->size(); ++index)
      model->register_module(fmt::format("block_{}", index), model->blocks->ptr(index));
    return model;
  };
  EXPECT_LT(count_saved({.activation_checkpointing = true}, with_own_names), with_one / 3);
  const auto marked = decoder({}, [](Decoder& model, const at::Tensor& x) {
    return checkpoint(
        [&](const at::Tensor& y) { return model.blocks->at<DecoderBlock>(1).forward(y); }, x);
  });
  EXPECT_EQ(count_saved({.activation_checkpointing = true}, marked), count_saved({}, marked));
  EXPECT_TRUE(trains_like_one_process({.tp_size = 2}, marked));
}

TEST_F(Traced, DrawsTheSameDropoutWithRecomputationAsWithout) {
  const auto gradient = [&](const Options& options) {
    restart(options);
    set_seed(3);
    net = decoder({.dropout = 0.3})();
    const auto model = accelerator->prepare(net);
    accelerator->backward(model(on_device(sequences_at(0, 8).data)).square().mean());
    return net->parameters()[0].grad().clone();
  };
  EXPECT_TRUE(close(gradient({.activation_checkpointing = true}), gradient({}), 1e-6));
  for (Options options : {Options{.tp_size = 2}, Options{.cp_size = 2}, Options{.sp_size = 2}}) {
    const at::Tensor without = gradient(options);
    options.activation_checkpointing = true;
    EXPECT_TRUE(close(gradient(options), without, 1e-6));
  }
}

TEST_F(Traced, CombinesWithShardingRecomputationCompilingAndMixedPrecision) {
  for (Options options :
       {Options{.tp_size = 2}, Options{.pp_size = 2}, Options{.cp_size = 2},
        Options{.pp_size = 2, .pipeline_schedule = PipelineSchedule::ZBH1},
        Options{.tp_size = 2, .pp_size = ranks / 2}, Options{.tp_size = ranks / 2, .sp_size = 2},
        Options{.pp_size = ranks / 2, .cp_size = 2}}) {
    SCOPED_TRACE(fmt::format("tp {} pp {} cp {}", options.tp_size.value_or(1),
                             options.pp_size.value_or(1), options.cp_size.value_or(1)));
    options.activation_checkpointing = true;
    options.sharding_strategy = FULL_SHARD;
    EXPECT_TRUE(trains_like_one_process(options));
    options.compile = true;
    EXPECT_TRUE(trains_like_one_process(options, decoder(), {8, 11}, 2e-5));
    options.mixed_precision = PrecisionType::BF16;
    for (const auto level : {AmpLevel::O1, AmpLevel::O2}) {
      options.amp_level = level;
      EXPECT_TRUE(trains_like_one_process(options, decoder(), {8, 11}, 0.08));
    }
  }
}

TEST_F(Traced, ResumesBeforeItsFirstCallOnAnotherMesh) {
  const detail::TemporaryFolder own;
  const std::filesystem::path folder = accelerator->broadcast_object(own.path().string());
  const auto make = [] {
    torch::manual_seed(0);
    auto model = decoder()();
    model->to(at::kDouble);
    return model;
  };
  const auto plain = make();
  const auto plain_optimizer = make_adamw(plain->parameters());
  int64_t index = 0;
  for (Options options : {Options{.tp_size = 2}, Options{.pp_size = 2}, Options{.cp_size = 2},
                          Options{.tp_size = 2}, Options{.sp_size = 2}, Options{}}) {
    if (index < 3) options.state_dict_type = StateDictType::SHARDED_STATE_DICT;
    if (index % 2 == 1) options.sharding_strategy = FULL_SHARD;
    restart(options);
    net = make();
    const auto adamw = make_adamw(net->parameters());
    const auto [model, optimizer] = accelerator->prepare(net, *adamw);
    if (index > 0) accelerator->load_state(folder / "checkpoint");
    const Batch all = sequences_at(index++, 8);
    accelerator->pipeline_step(model, own_rows(all), sequence_loss);
    optimizer.step();
    accelerator->save_state(folder / "checkpoint");
    plain_optimizer->zero_grad();
    sequence_loss(plain->forward(all.data), all.target).backward();
    plain_optimizer->step();
    for (const auto& entry : accelerator->get_state_dict(model))
      EXPECT_TRUE(close(*entry, plain->named_parameters()[entry.key()], 1e-9))
          << index << entry.key();
  }
  accelerator->wait_for_everyone();
}

TEST_F(Traced, RefusesToUseASliceAsIfItWereWhole) {
  restart({.tp_size = 2});
  const auto module = std::make_shared<Decoder>();
  const auto model = accelerator->prepare(module);
  const at::Tensor tokens = on_device(sequences_at(0, 8).data);
  const at::Tensor logits = model(tokens);
  const Fragments fragments{"a slice of", "table.weight", "model(x)"};
  EXPECT_TRUE(refuses([&] { module->forward(tokens); }, fragments));
  EXPECT_TRUE(refuses([&] { model->forward(tokens); }, fragments));
  EXPECT_TRUE(refuses([&] { static_cast<void>(module->table->weight.square()); }, fragments));
  accelerator->summon_full_params(model, [&] {
    if (rank == 0) {
      EXPECT_TRUE(close(module->forward(tokens), logits, 1e-5));
    }
  });
}

TEST_F(Traced, StopsRanksThatTakeDifferentBranches) {
  const auto make = decoder(
      {}, [&](Decoder& /*model*/, const at::Tensor& x) { return rank % 2 == 0 ? x : x.sin(); });
  for (const Options& options : {Options{.tp_size = 2}, Options{.cp_size = 2}}) {
    restart(options);
    const auto model = accelerator->prepare(make());
    EXPECT_TRUE(refuses([&] { model(on_device(sequences_at(0, 8).data)); }, {"the same branches"}));
  }
}

}  // namespace
}  // namespace accel::tests
