// Checkpoints and weights to and from the real Accelerate.
#include "checkpoint/state/values.hpp"
#include "checkpoint/storage/weight_files.hpp"
#include "support/command.hpp"
#include "support/trainer.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::tests {
namespace {

using namespace torch::nn;
using namespace torch::optim;

class WithPython : public PythonTest {
 protected:
  AssertionResult python(const std::string& what) {
    return succeeded(run({"python", PROJECT_FOLDER "/tests/checkpoint/python_side.py", what}));
  }

  static std::unique_ptr<Optimizer> make_optimizer(std::string_view name, const Weights& weights) {
    if (name == "adamw") return std::make_unique<AdamW>(weights, AdamWOptions(0.02).amsgrad(true));
    if (name == "adam") return std::make_unique<Adam>(weights, AdamOptions(0.02).weight_decay(0.2));
    if (name == "sgd") return std::make_unique<SGD>(weights, SGDOptions(0.03).momentum(0.8));
    if (name == "adagrad") return std::make_unique<Adagrad>(weights, AdagradOptions(0.02));
    return std::make_unique<RMSprop>(weights, RMSpropOptions(0.002).momentum(0.6).centered(true));
  }

  /// Its settings differ from Python's, so each side must take them from the other's checkpoint.
  Named train(const std::string& name, const std::string& source, int64_t updates) {
    Accelerator accelerator({.scaler = {.enabled = true, .init_scale = 8}});
    Sequential net(Linear(LinearOptions(6, 6).bias(false)), BatchNorm1d(6), Tanh(), Dropout(0.3),
                   Linear(6, 6));
    for (const auto& list : {net->parameters(), net->buffers()}) {
      for (const auto& tensor : list)
        tensor.set_data(tensor.is_floating_point() ? tensor.to(at::kDouble) : tensor);
    }
    const auto plain = make_optimizer(name, net->parameters());
    LambdaLR schedule(*plain, [](int64_t step) { return std::pow(0.9, step); });
    const auto [model, optimizer, scheduler] = accelerator.prepare(net, *plain, schedule);
    int64_t counter = 0;
    accelerator.register_for_checkpointing(counter);
    if (!source.empty()) accelerator.load_state(temp_dir() / source);
    while (counter < updates) {
      const auto rows = torch::rand({8, 6}, at::kDouble);
      accelerator.backward(at::mse_loss(model(rows), rows));
      optimizer.step();
      scheduler.step();
      optimizer.zero_grad();
      if (++counter == 3)
        accelerator.save_state(temp_dir() / ("cpp_" + name),
                               {.safe_serialization = name != "adam"});
    }
    Named state{{"counter", torch::tensor(counter)},
                {"scale", torch::tensor(accelerator.scaler().get_scale())}};
    for (const auto& item : accelerator.get_state_dict(model)) state[item.key()] = item.value();
    return state;
  }

  /// Python had "query" before "key", and "fc1" before "fc2". Each weight's momentum is its value.
  void expect_unnamed_states_matched_or_refused() {
    using Layers = std::vector<std::pair<std::string, int64_t>>;
    const auto load = [&](const char* source, const Layers& layers, bool reverses) {
      Accelerator accelerator;
      const auto net = std::make_shared<Module>();
      for (const auto& [name, width] : layers) net->register_module(name, Linear(1, width));
      Weights weights = net->parameters();
      if (reverses) std::ranges::reverse(weights);
      SGD sgd(weights, 1);
      const auto handles = accelerator.prepare(net, sgd);
      accelerator.load_state(temp_dir() / source);
      for (const at::Tensor& weight : weights) {
        auto& state = dynamic_cast<SGDParamState&>(*sgd.state().at(detail::identity(weight)));
        EXPECT_TRUE(state.momentum_buffer().equal(weight)) << source;
      }
    };
    load("distinct", {{"key", 3}, {"query", 2}}, false);
    load("numbered", {{"fc1", 2}, {"fc2", 2}}, false);
    load("named", {{"key", 2}, {"query", 2}}, true);
    const Fragments advice = {"same shapes", "named_parameters()"};
    EXPECT_TRUE(refuses([&] { load("numbered", {{"fc2", 2}, {"fc1", 2}}, false); }, advice));
    EXPECT_TRUE(refuses([&] { load("numbered", {{"fc1", 2}, {"fc2", 2}}, true); }, advice));
    EXPECT_TRUE(refuses([&] { load("alike", {{"key", 2}, {"query", 2}}, false); }, advice));
  }

  Named read(const std::string& name) {
    Named tensors;
    for (const auto& [key, stored] : detail::read_weights(detail::FolderView(temp_dir()), name)) {
      tensors[key] = detail::read_tensor(*stored);
    }
    return tensors;
  }

  void expect_close(const Named& actual, const std::string& file) {
    const Named expected = read(file);
    ASSERT_EQ(actual.size(), expected.size());
    for (const auto& [name, tensor] : expected)
      EXPECT_TRUE(close(actual.at(name), tensor, 1e-6)) << name << " in " << file;
  }
};

TEST_F(WithPython, EachSideContinuesFromTheOthersCheckpoint) {
  std::map<std::string, Named> uninterrupted;
  for (const char* name : {"adamw", "adam", "sgd", "adagrad", "rmsprop"})
    uninterrupted[name] = train(name, "", 9);
  ASSERT_TRUE(python("resume_each"));
  expect_unnamed_states_matched_or_refused();
  for (const auto& [name, state] : uninterrupted) {
    expect_close(state, fmt::format("continued_{}.safetensors", name));
    expect_close(train(name, "python_" + name, 6), fmt::format("python_{}.safetensors", name));
    expect_close(train(name, "continued_" + name, 9),
                 fmt::format("continued_{}.safetensors", name));
  }
  expect_close(train("adamw", "fsdp", 6), "python_adamw.safetensors");
  EXPECT_TRUE(
      contains(accel({"inspect", "python_sgd"}).output, {"model 0: 8 tensors", "readable"}));
  flip_byte(temp_dir() / "python_adam/optimizer.bin", 100);
  EXPECT_TRUE(refuses([&] { train("adam", "python_adam", 6); }, {"optimizer.bin is damaged"}));
  remove(temp_dir() / "python_sgd/random_states_0.pkl");
  EXPECT_TRUE(refuses([&] { train("sgd", "python_sgd", 6); }, {"random_states_0.pkl"}));
}

TEST_F(WithPython, EachSideReadsTheOthersWeights) {
  const auto make_net = [] {
    const Linear first(4, 4);
    const Linear last(4, 4);
    last->weight.set_data(first->weight);
    return Sequential(first, Conv2d(2, 3, 2), last);
  };
  Accelerator accelerator({.state_dict_type = StateDictType::SHARDED_STATE_DICT});
  const auto net = accelerator.prepare(make_net());
  accelerator.save_model(net, temp_dir() / "safe", {.max_shard_size = 100});
  accelerator.save_model(net, temp_dir() / "pickled",
                         {.max_shard_size = 100, .safe_serialization = false});
  accelerator.save_state(temp_dir() / "sharded");
  ASSERT_TRUE(succeeded(accel({"merge-weights", "sharded", "merged"})));
  Module typed;
  for (const auto dtype :
       {at::kBool, at::kBFloat16, at::kUInt16, at::kFloat8_e4m3fn, at::kComplexDouble}) {
    typed.register_buffer(detail::dtype_name(dtype), torch::arange(3).to(dtype));
  }
  accelerator.save_model(typed, temp_dir() / "types", {.safe_serialization = false});
  ASSERT_TRUE(python("weights"));

  for (const char* name : {"safe", "pickled", "old.bin", "protocol5.pt", "views.bin"}) {
    const auto loaded = make_net();
    load_checkpoint_in_model(loaded, temp_dir() / "out" / name);
    EXPECT_TRUE(match(loaded->parameters(), net->parameters(), 0)) << name;
  }
  EXPECT_TRUE(identical(read("types/again.bin"), read("types/pytorch_model.bin")));
}

}  // namespace
}  // namespace accel::tests
