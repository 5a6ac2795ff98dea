// One process with an ExportedModel: its module, its modes, its inputs, and files that it refuses.
#include "exported/exports.hpp"
#include "torch_internals/storage_guard.hpp"

namespace accel::tests {
namespace {

class ExportedFiles : public FileTest {
 protected:
  void SetUp() override {
    if (!SmallExports::can_be_made()) GTEST_SKIP() << "needs Python's torch";
  }
  static std::filesystem::path path(const std::string& name) {
    static const SmallExports exports(/*with_odd_files=*/true);
    return exports.path(name);
  }
  static ExportedModel open(const std::string& name, const ExportedModelOptions& options = {}) {
    return ExportedModel(path(name + ".pt2"), options);
  }

  at::Tensor x = at::randn({5, 6});
};

TEST_F(ExportedFiles, HavePythonsNamesAndListATiedWeightOnce) {
  const ExportedModel net = open("net");
  const auto names = net->named_parameters().keys();
  EXPECT_EQ(names.size(), 15);
  EXPECT_EQ(names.at(2), "blocks.0.up.weight");
  EXPECT_EQ(std::ranges::count(names, "blocks.1.up.weight"), 0);
  EXPECT_EQ(net->named_modules()["blocks.1"]->name(), "__main__.Block");
  EXPECT_EQ(net->input_names(), std::vector<std::string>{"x"});
  Accelerator accelerator;
  const auto state = accelerator.get_state_dict(accelerator.prepare(net));
  EXPECT_TRUE(state["blocks.1.up.weight"].is_same(state["blocks.0.up.weight"]));
  EXPECT_TRUE(state.contains("order") && !state.contains("gain"));
  // Python's own state dict fits, with its tied name and without the unsaved buffer.
  EXPECT_NO_THROW(load_checkpoint_in_model(net, path("state.pt")));
}

TEST_F(ExportedFiles, ReadALargeWeightOnlyWhenItIsUsed) {
  const auto copy = write("copy.pt2", read_file(path("net.pt2")));
  ExportedModel net(copy);
  std::filesystem::remove(copy);
  net->to(at::kDouble);
  const at::Tensor weight = net->named_parameters()["blocks.0.up.weight"];
  EXPECT_TRUE(detail::guard_of(weight));
  EXPECT_TRUE(close(net(x.to(at::kDouble)), open("net")(x), 1e-5));
  EXPECT_FALSE(detail::guard_of(weight));
}

TEST_F(ExportedFiles, RunInAnyFloatingDtype) {
  ExportedModel narrow = open("net");
  narrow->to(at::kBFloat16);
  const at::Tensor output = narrow(x.to(at::kBFloat16));
  EXPECT_EQ(output.scalar_type(), at::kBFloat16);
  EXPECT_TRUE(close(output, open("net")(x), 0.1));
  EXPECT_EQ(narrow->named_buffers()["order"].scalar_type(), at::kLong);
  ExportedModel wide = open("half");
  wide->to(at::kFloat);
  EXPECT_TRUE(close(wide(x), open("half")(x.to(at::kBFloat16)), 0.1));
}

TEST_F(ExportedFiles, GiveTheSameWhenDeflatedOrDecomposed) {
  for (const char* name : {"deflated", "decomposed"}) {
    ExportedModel plain = open("net");
    ExportedModel other = open(name);
    for (const bool trains : {true, false}) {
      plain->train(trains);
      other->train(trains);
      EXPECT_TRUE(close(other(x), plain(x), 1e-5)) << name;
    }
    for (const auto& buffer : plain->named_buffers())
      EXPECT_TRUE(close(other->named_buffers()[buffer.key()], *buffer, 1e-5)) << buffer.key();
    EXPECT_EQ(other->named_buffers()["norm.num_batches_tracked"].item<int>(), 1);
  }
}

TEST_F(ExportedFiles, RunLoops) { EXPECT_TRUE(close(open("looping")(x, x), x * x * x * 2, 1e-5)); }

TEST_F(ExportedFiles, RefuseToTrainWhatWasExportedForEvaluation) {
  ExportedModel net = open("evaluating");
  EXPECT_TRUE(refuses([&] { net(x); }, {"blocks.0.drop", "model.train()", "allow_eval_mode"}));
  EXPECT_TRUE(open("evaluating", {.allow_eval_mode = true})(x).requires_grad());
  const at::NoGradGuard no_gradients;
  EXPECT_TRUE(close(net(x), net(x), 0));
}

TEST_F(ExportedFiles, DropOnlyInTrainingAndSayWhereTheyCannotTell) {
  ExportedModel net = open("dropping");
  EXPECT_FALSE(close(net(x), net(x)));
  net->eval();
  EXPECT_TRUE(close(net(x), net(x), 0));
  ExportedModel noisy = open("noisy");
  noisy->eval();
  EXPECT_TRUE(refuses([&] { noisy(x, x); }, {"rand_like", "eval_program"}));
  EXPECT_TRUE(
      refuses([&] { open("noisy", {.eval_program = path("net.pt2")}); }, {"net.pt2", "lacks"}));
}

TEST_F(ExportedFiles, NameAnInputThatDoesNotFit) {
  ExportedModel net = open("net");
  EXPECT_TRUE(refuses([&] { net(at::ones({5, 7})); }, {"x is float32[5, 7]", "float32[*, 6]"}));
  EXPECT_TRUE(refuses([&] { net(x.to(at::kLong)); }, {"x is int64[5, 6]"}));
  EXPECT_TRUE(refuses([&] { net(x, x); }, {"takes 1 input", "given 2"}));
  EXPECT_TRUE(refuses([&] { net(NamedInputs{{"y", x}}); }, {"no input y", "are: x"}));
  ExportedModel doubled = open("doubled");
  const auto add = [&](int64_t rows, int64_t others) {
    return doubled(NamedInputs{{"second", at::ones({others, 6})}, {"first", at::zeros({rows, 6})}});
  };
  EXPECT_TRUE(close(add(1, 2), at::full({2, 6}, 2.0)));
  EXPECT_TRUE(refuses([&] { add(3, 5); }, {"second", "dim 0 must go with dim 0 of first"}));
  EXPECT_TRUE(refuses([&] { add(9, 18); }, {"first", "the limit is 8"}));
  EXPECT_TRUE(refuses([&] { doubled(NamedInputs{{"first", x}}); }, {"second is undefined"}));
}

TEST_F(ExportedFiles, RefuseASizeForWhichPythonTakesAnotherBranch) {
  ExportedModel net = open("branching");
  EXPECT_TRUE(close(net(at::ones({6, 6}), at::ones({6, 6})), at::full({6, 6}, 4.0)));
  EXPECT_TRUE(refuses([&] { net(x, x); }, {"% 2", "first is float32[5, 6]"}));
  EXPECT_TRUE(
      refuses([&] { net(x.slice(0, 4), x.slice(0, 4)); }, {"% 2", "first is float32[1, 6]"}));
}

TEST_F(ExportedFiles, AreRefusedAtLoadWithTheCause) {
  const auto is_refused = [](const std::string& name, Fragments fragments) {
    const auto names_file = refuses([&] { open(name); }, {name + ".pt2"});
    return names_file ? refuses([&] { open(name); }, fragments) : names_file;
  };
  EXPECT_TRUE(is_refused("missing", {"mine::secret", "lacks"}));
  EXPECT_TRUE(is_refused("reading", {"aten::from_file", "files or the network"}));
  EXPECT_TRUE(is_refused("sending", {"c10d::barrier", "files or the network"}));
  EXPECT_TRUE(is_refused("mistyped", {"aten::relu in head", "no argument input"}));
  EXPECT_TRUE(is_refused("newer", {"version 9", "Upgrade accel"}));
  EXPECT_TRUE(is_refused("headless", {"schema", "graph_module"}));
  EXPECT_TRUE(is_refused("pickled", {"head.bias", "pickled"}));
  EXPECT_TRUE(is_refused("outside", {"head.bias", "larger than"}));
  EXPECT_TRUE(is_refused("absent", {}));
  EXPECT_TRUE(refuses([&] { ExportedModel(path("state.pt")); }, {"torch.export.save"}));

  std::string bytes = read_file(path("net.pt2"));
  EXPECT_THROW(ExportedModel(write("cut.pt2", bytes.substr(0, bytes.size() / 2))), Damage);
  const auto weight = open("net")->named_parameters()["blocks.0.up.weight"].clone();
  bytes.at(bytes.find(std::string_view(static_cast<const char*>(weight.const_data_ptr()), 16))) ^=
      1;
  EXPECT_TRUE(
      refuses([&] { ExportedModel(write("flipped.pt2", bytes)); }, {"weight_", "checksum"}));
}

}  // namespace
}  // namespace accel::tests
