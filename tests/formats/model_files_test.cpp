// save_model and load_checkpoint_in_model.
#include <fstream>

#include "support/trainer.hpp"

namespace accel::tests {
namespace {

using ModelFiles = CheckpointTest;

struct Bag : torch::nn::Module {
  explicit Bag(const Named& tensors) {
    for (const auto& [name, tensor] : tensors) register_buffer(name, tensor);
  }
};

Named named(const torch::OrderedDict<std::string, at::Tensor>& tensors) {
  const auto pairs = tensors.pairs();
  return {pairs.begin(), pairs.end()};
}

TEST_F(ModelFiles, RoundTripSingleOrSplitInEitherSerializationUnderAnyStrategy) {
  for (const auto strategy : {ShardingStrategy::NO_SHARD, ShardingStrategy::SHARD_GRAD_OP,
                              ShardingStrategy::FULL_SHARD}) {
    restart_with(
        sharded(strategy, {.mixed_precision = PrecisionType::BF16, .amp_level = AmpLevel::O2}));
    Trainer trainer;
    for (const SaveModelOptions options :
         {SaveModelOptions{100, true}, {1000, true}, {1000, false}, {100, false}}) {
      const Path target = folder / (options.safe_serialization ? "safe" : "pickled");
      trainer.train(trainer.updates + 1);
      const Named expected = named(accelerator->get_state_dict(trainer.model));
      accelerator->save_model(trainer.model, target, options);
      trainer.train(trainer.updates + 1);
      load_checkpoint_in_model(trainer.model, target);
      EXPECT_TRUE(identical(named(accelerator->get_state_dict(trainer.model)), expected));

      Zoo plain;
      plain->conv->weight.set_data(plain->conv->weight.contiguous());
      load_checkpoint_in_model(plain, target);
      EXPECT_TRUE(plain->conv->weight.equal(expected.at("conv.weight")));
      EXPECT_TRUE(plain->mix->weight.equal(expected.at("tied")));
    }
  }
  EXPECT_EQ(listing(folder / "safe"), "model.safetensors");
  EXPECT_TRUE(contains(listing(folder / "pickled"),
                       {"pytorch_model-00001-of-0000", "pytorch_model.bin.index.json"}));
  EXPECT_FALSE(exists(folder / "pickled" / WEIGHTS_NAME));
}

TEST_F(ModelFiles, KeepTheBitsOfEveryDtype) {
  using enum at::ScalarType;
  for (const bool is_safe : {true, false}) {
    Named saved{{"empty", torch::ones({0, 3})},
                {"scalar", torch::tensor(2.5)},
                {"strided", torch::arange(9).slice(0, 1, 9, 3)}};
    for (const auto dtype : {Bool,
                             Byte,
                             Char,
                             Short,
                             Int,
                             Long,
                             UInt16,
                             UInt32,
                             UInt64,
                             Half,
                             BFloat16,
                             Float,
                             Double,
                             ComplexFloat,
                             Float8_e5m2,
                             Float8_e4m3fn,
                             Float8_e5m2fnuz,
                             Float8_e4m3fnuz,
                             Float8_e8m0fnu,
                             ComplexHalf,
                             ComplexDouble}) {
      if (is_safe && (dtype == ComplexHalf || dtype == ComplexDouble)) continue;
      saved[c10::toString(dtype)] =
          (at::arange(48) % (dtype == Bool ? 2 : 48)).to(Byte).view({3, 16}).view(dtype);
    }
    Named loaded;
    for (const auto& [name, tensor] : saved) loaded[name] = at::empty_like(tensor);
    loaded["strided"] = torch::zeros({3, 2}, Long).select(1, 1);
    const Path target = folder / std::to_string(static_cast<int>(is_safe));
    accelerator->save_model(Bag(saved), target, {.safe_serialization = is_safe});
    load_checkpoint_in_model(Bag(loaded), target);
    EXPECT_TRUE(identical(loaded, saved));
  }
  const auto wide = std::make_shared<Bag>(Named{{"z", torch::full({5}, 3, ComplexDouble)}});
  EXPECT_TRUE(refuses([&] { accelerator->save_model(wide, folder); },
                      {"z", "complex128", "safe_serialization"}));

  restart_with({.state_dict_type = StateDictType::SHARDED_STATE_DICT});
  const auto model = accelerator->prepare(wide);
  accelerator->save_state();
  wide->buffers()[0].zero_();
  accelerator->resume();
  EXPECT_TRUE(wide->buffers()[0].equal(torch::full({5}, 3, ComplexDouble)));
}

TEST_F(ModelFiles, MatchStrictlyOrLenientlyAfterRenaming) {
  accelerator->save_model(Bag({{"old_a", torch::ones({2}, at::kHalf)},
                               {"b", torch::ones({3})},
                               {"c", torch::ones({1})}}),
                          folder);
  const Path file = folder / SAFE_WEIGHTS_NAME;
  const Named own{{"a", torch::zeros({2})}, {"b", torch::zeros({3})}};
  const Bag bag(own);
  EXPECT_TRUE(refuses([&] { load_checkpoint_in_model(bag, file); },
                      {"model.safetensors", "missing: a", "unexpected: c, old_a"}));
  EXPECT_FALSE(own.at("b").any().item<bool>());

  const auto keys = load_checkpoint_in_model(bag, file, {.strict = false});
  EXPECT_EQ(keys.missing_keys, std::vector<std::string>{"a"});
  EXPECT_EQ(keys.unexpected_keys, (std::vector<std::string>{"c", "old_a"}));
  EXPECT_TRUE(own.at("b").all().item<bool>());

  const auto rename = [](const std::string& name) {
    return name == "c" ? std::nullopt : std::optional(name.substr(name.size() - 1));
  };
  load_checkpoint_in_model(bag, file, {.rename = rename});
  EXPECT_TRUE(own.at("a").equal(torch::ones({2})));
  EXPECT_TRUE(refuses(
      [&] { load_checkpoint_in_model(bag, file, {.rename = [](const auto&) { return "a"; }}); },
      {"rename gives the name a"}));
  EXPECT_TRUE(refuses(
      [&] { load_checkpoint_in_model(Bag({{"b", torch::ones({4})}}), file, {.strict = false}); },
      {"misshapen: b"}));
  EXPECT_TRUE(refuses([&] { load_checkpoint_in_model(bag, folder / "absent.bin"); },
                      {"absent.bin", "No such file"}));
}

TEST_F(ModelFiles, RecordTiesAndRefuseToTieWhatDiffers) {
  const auto flat = torch::arange(4.0);
  accelerator->save_model(
      Bag({{"a", flat}, {"alias", flat.detach()}, {"half", flat.slice(0, 2)}, {"other", -flat}}),
      folder);
  const Named apart{
      {"a", torch::zeros({4})}, {"alias", torch::zeros({4})}, {"half", torch::zeros({2})}};
  load_checkpoint_in_model(Bag(apart), folder, {.strict = false});
  EXPECT_TRUE(identical(apart, {{"a", flat}, {"alias", flat}, {"half", flat.slice(0, 2)}}));
  const auto one = torch::zeros({4});
  EXPECT_TRUE(refuses(
      [&] {
        load_checkpoint_in_model(Bag({{"a", one}, {"other", one}}), folder, {.strict = false});
      },
      {"other is tied to a"}));
}

TEST_F(ModelFiles, ComeOutOfACheckpointAndNeverDamageOne) {
  for (const auto layout : {StateDictType::SHARDED_STATE_DICT, StateDictType::FULL_STATE_DICT}) {
    restart_with(sharded(ShardingStrategy::FULL_SHARD, {.state_dict_type = layout}));
    Trainer trainer;
    trainer.train(1);
    const Path saved = accelerator->save_state();
    const auto weights = accelerator->get_state_dict(trainer.model);
    Zoo plain;
    load_checkpoint_in_model(plain, saved);
    EXPECT_TRUE(plain->conv->weight.equal(weights["conv.weight"]));
    accelerator->save_model(trainer.model, saved);
    if (layout == StateDictType::SHARDED_STATE_DICT) continue;
    trainer.train(2);
    EXPECT_TRUE(refuses([&] { accelerator->save_model(trainer.model, saved); },
                        {"belongs to a checkpoint"}));
    EXPECT_TRUE(accelerator->resume());
    on_first_rank([&] {
      flip_byte(saved / SAFE_WEIGHTS_NAME,
                static_cast<int64_t>(file_size(saved / SAFE_WEIGHTS_NAME)) - 1);
    });
    EXPECT_TRUE(
        refuses([&] { load_checkpoint_in_model(plain, saved); }, {"model.safetensors is damaged"}));
  }
}

TEST_F(ModelFiles, FillAnEmptyModelAndATorchScriptModule) {
  set_seed(0);
  const torch::nn::Linear source(600, 600);
  accelerator->save_model(source, folder);
  const auto make_empty = [] {
    const auto empty = init_empty_weights();
    return torch::nn::Linear(600, 600);
  };
  const auto empty = make_empty();
  load_checkpoint_in_model(empty, folder);
  EXPECT_TRUE(empty->weight.equal(source->weight));

  torch::jit::Module script("Script");
  script.register_parameter("weight", torch::zeros({600, 600}), false);
  script.register_buffer("bias", torch::zeros({600}));
  load_checkpoint_in_model(script, folder);
  EXPECT_TRUE(script.attr("bias").toTensor().equal(source->bias));
  on_first_rank([&] { script.save(folder / "script.pt"); });
  EXPECT_TRUE(
      refuses([&] { load_checkpoint_in_model(script, folder / "script.pt"); }, {"script.pt"}));
}

}  // namespace
}  // namespace accel::tests
