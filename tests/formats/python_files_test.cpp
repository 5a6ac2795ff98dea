// Files of weights as Python's users write them.
#include "checkpoint/state/values.hpp"
#include "checkpoint/storage/stored_checkpoint.hpp"
#include "formats/zip.hpp"
#include "support/command.hpp"
#include "support/trainer.hpp"

namespace accel::tests {
namespace {

class PythonFiles : public PythonTest {
 protected:
  Named load(const Path& path, const LoadModelOptions& options = {}) {
    torch::nn::Module net;
    net.register_module("fc", torch::nn::Linear(4, 4));
    net.register_module("norm", torch::nn::BatchNorm1d(4));
    load_checkpoint_in_model(net, temp_dir() / path, options);
    Named state;
    for (const auto& list : {net.named_parameters(), net.named_buffers()}) {
      for (const auto& item : list) state[item.key()] = item.value().detach();
    }
    return state;
  }

  AssertionResult is_refused(const Path& path, Fragments fragments) {
    return refuses([&] { load(path, {.strict = false}); }, fragments);
  }
};

// One test, since Python takes seconds to start.
TEST_F(PythonFiles, LoadOrAreRefusedWithTheCause) {
  ASSERT_TRUE(succeeded(run({"python", PROJECT_FOLDER "/tests/formats/python_files.py"})));
  const Named expected = load("expected.safetensors");
  const auto names = detail::names_in(temp_dir() / "loads");
  EXPECT_EQ(names.size(), 21);
  for (const std::string& name : names)
    EXPECT_TRUE(identical(load("loads/" + name), expected)) << name;

  EXPECT_TRUE(is_refused("two.pt", {"two.pt", "several state dicts: critic, generator", "entry"}));
  EXPECT_TRUE(identical(load("two.pt", {.entry = "generator"}), expected));
  EXPECT_TRUE(identical(load("loads/lightning.ckpt", {.entry = "state_dict.net"}), expected));
  EXPECT_TRUE(
      load("loads/legacy_wrapped.pt", {.entry = "ema"})["fc.bias"].equal(-expected.at("fc.bias")));
  EXPECT_TRUE(refuses([&] { load("two.pt", {.entry = "ema"}); }, {"two.pt", "entry 'ema'"}));

  EXPECT_TRUE(is_refused("pipeline", {"diffusers pipeline", "vae"}));
  EXPECT_TRUE(is_refused("pipeline/vae", {"several variants", "fp16", "non_ema"}));
  EXPECT_TRUE(is_refused("whole.pt", {"__main__.Net", "state_dict()"}));
  EXPECT_TRUE(is_refused("meta.pt", {"'fc.bias'", "meta"}));
  EXPECT_TRUE(is_refused("outside.pt", {"sparse tensor", "malformed"}));

  EXPECT_TRUE(is_refused("bomb.pt", {"bomb.pt", "inflates to more than", "limit"}));
  EXPECT_TRUE(is_refused("pickle_bomb.pt", {"data.pkl is too large", "limit"}));
  EXPECT_TRUE(rejected(accel({"merge-weights", "expanded", "out"}), {"expand to more", "limit"}));
  const detail::StoredCheckpoint repeated{detail::FolderView(temp_dir() / "repeated")};
  EXPECT_TRUE(refuses([&] { repeated.read("pytorch_model.bin", detail::to_state_dict); },
                      {"expand to more", "limit"}));

  const Path deflated = temp_dir() / "loads/deflated.pt";
  flip_byte(deflated,
            detail::read_zip(detail::InputFile(deflated)).at("wrapped/data/0").bytes.begin + 9);
  EXPECT_TRUE(contains(accel({"inspect", deflated}).output, {"DAMAGED", "do not inflate"}));
}

}  // namespace
}  // namespace accel::tests
