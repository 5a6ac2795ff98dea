// save_model and load_checkpoint_in_model.
#include <sys/resource.h>
#include <torch/serialize.h>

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
    for (const SaveModelOptions& options :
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
  const torch::nn::Linear copy(600, 600);
  load_checkpoint_in_model(copy, folder / "script.pt");
  EXPECT_TRUE(match(copy->parameters(), source->parameters(), 0));
}

TEST_F(ModelFiles, ComeFromLibTorchsOwnWritersAlsoIntoShards) {
  restart_with(sharded(ShardingStrategy::FULL_SHARD));
  set_seed(1);
  const Zoo source;
  source->norm->running_mean.uniform_();
  Named expected = named(source->named_parameters());
  expected.merge(named(source->named_buffers()));
  on_first_rank([&] {
    torch::save(source, folder / "module.pt");
    torch::save(source->parameters(), folder / "parameters.pt");
    torch::serialize::OutputArchive outer;
    torch::serialize::OutputArchive inner;
    source->save(inner);
    outer.write("net", inner);
    outer.write("epoch", torch::tensor(3));
    outer.save_to(folder / "archive.pt");
    const c10::Dict<std::string, at::Tensor> dict;
    for (const auto& [name, tensor] : expected) dict.insert(name, tensor.detach());
    dict.insert_or_assign("conv.weight", source->conv->weight.detach().to_sparse());
    dict.insert_or_assign("norm.num_batches_tracked", torch::zeros({}, at::kUInt16));
    const auto bytes = torch::pickle_save(dict);
    std::ofstream(folder / "dict.pt").write(bytes.data(), std::ssize(bytes));
  });
  for (const std::string name : {"module.pt", "archive.pt", "dict.pt"}) {
    const auto model = accelerator->prepare(Zoo());
    load_checkpoint_in_model(model, folder / name, {.entry = name == "archive.pt" ? "net" : ""});
    EXPECT_TRUE(identical(named(accelerator->get_state_dict(model)), expected)) << name;
  }
  const Zoo plain;
  EXPECT_TRUE(refuses([&] { load_checkpoint_in_model(plain, folder / "parameters.pt"); },
                      {"missing: norm.running_mean"}));
  load_checkpoint_in_model(plain, folder / "parameters.pt", {.strict = false});
  EXPECT_TRUE(match(plain->parameters(), source->parameters(), 0));
}

TEST_F(ModelFiles, LoseAPrefixOnlyIfAllHaveItAndThenFillTheModel) {
  set_seed(2);
  torch::nn::Module wrapper;
  const auto inner = wrapper.register_module("module", torch::nn::Linear(2, 2));
  accelerator->save_model(wrapper, folder / "one");
  const auto other = wrapper.register_module("other", torch::nn::Linear(2, 2));
  accelerator->save_model(wrapper, folder / "two");
  const torch::nn::Linear linear(2, 2);
  EXPECT_TRUE(refuses([&] { load_checkpoint_in_model(linear, folder / "two"); }, {"entry"}));
  load_checkpoint_in_model(linear, folder / "one");
  EXPECT_TRUE(linear->weight.equal(inner->weight));
  load_checkpoint_in_model(linear, folder / "two", {.entry = "other"});
  EXPECT_TRUE(linear->weight.equal(other->weight));
  const Bag larger({{"bias", torch::zeros({2})}, {"more", torch::zeros({2})}});
  EXPECT_EQ(load_checkpoint_in_model(larger, folder / "one", {.strict = false}).missing_keys.size(),
            2);
}

TEST_F(ModelFiles, AreMoreThanMayBeOpenAtOnce) {
  constexpr int files = 100;
  Named saved;
  Named loaded;
  for (int index = 0; index < files; ++index) {
    saved[fmt::format("w{}", index)] = torch::full({1}, index + 1.0);
    loaded[fmt::format("w{}", index)] = torch::zeros({1});
  }
  const auto open_now = std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
  rlimit before{};
  ASSERT_EQ(getrlimit(RLIMIT_NOFILE, &before), 0);
  const rlimit low{.rlim_cur = static_cast<rlim_t>(open_now + (files / 4)),
                   .rlim_max = before.rlim_max};
  ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &low), 0);
  EXPECT_NO_THROW({
    accelerator->save_model(Bag(saved), folder, {.max_shard_size = 4});
    load_checkpoint_in_model(Bag(loaded), folder);
  });
  ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &before), 0);
  EXPECT_TRUE(exists(folder / "model-00100-of-00100.safetensors"));
  EXPECT_TRUE(identical(loaded, saved));
}

TEST_F(ModelFiles, TakeNamesThatSafetensorsReservesAndExpandedBuffers) {
  const auto make = [](double value) {
    const auto model = std::make_shared<torch::nn::Module>();
    const auto weight = model->register_parameter("__metadata__", torch::full({5}, value));
    model->register_parameter("format", weight);
    model->register_module("accel", std::make_shared<torch::nn::Module>())
        ->register_parameter("parts", weight);
    model->register_buffer("positions", (torch::arange(3.0) * value).expand({2, 3}));
    return model;
  };
  for (const auto layout : {StateDictType::SHARDED_STATE_DICT, StateDictType::FULL_STATE_DICT}) {
    restart_with(sharded(ShardingStrategy::FULL_SHARD, {.state_dict_type = layout}));
    Named expected;
    at::Tensor registered = torch::ones({1}).expand({4});
    accelerator->register_for_checkpointing(registered);
    {
      const auto model = accelerator->prepare(make(2));
      expected = named(accelerator->get_state_dict(model));
      accelerator->save_state(folder / "state");
    }
    const auto model = accelerator->prepare(make(1));
    registered[0].zero_();
    accelerator->load_state(folder / "state");
    EXPECT_TRUE(identical(named(accelerator->get_state_dict(model)), expected));
    EXPECT_TRUE(registered.equal(torch::ones({4})));
  }
  const Named untied{{"__metadata__", torch::zeros({5})}, {"format", torch::zeros({5})}};
  load_checkpoint_in_model(Bag(untied), folder / "state", {.strict = false});
  for (const auto& [name, tensor] : untied) EXPECT_TRUE(tensor.eq(2).all().item<bool>()) << name;

  accelerator->save_model(Bag({{"mask", torch::eye(2)}}), folder / "eye");
  const Bag expanded({{"mask", torch::zeros({2}).expand({2, 2})}});
  EXPECT_TRUE(refuses([&] { load_checkpoint_in_model(expanded, folder / "eye"); },
                      {"mask was made by expand()", "clone()"}));
}

TEST_F(ModelFiles, FillSparseBuffersInTheirOwnLayouts) {
  const auto in_each_layout = [](const at::Tensor& dense) {
    return Named{{"coo", dense.to_sparse()},
                 {"csr", dense.to_sparse_csr()},
                 {"bsc", dense.to_sparse_bsc({2, 1})}};
  };
  const auto values = torch::arange(16.0).view({4, 4}).tril();
  accelerator->save_model(Bag(in_each_layout(values)), folder);
  const Named loaded = in_each_layout(torch::eye(4));
  load_checkpoint_in_model(Bag(loaded), folder);
  for (const auto& [name, tensor] : in_each_layout(values)) {
    EXPECT_EQ(loaded.at(name).layout(), tensor.layout());
    EXPECT_TRUE(loaded.at(name).to_dense().equal(values)) << name;
  }
}

}  // namespace
}  // namespace accel::tests
