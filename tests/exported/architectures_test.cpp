// Exported models against the Python originals: outputs, gradients and buffers, in both modes,
// plain and compiled.
#include "formats/pt2/program.hpp"
#include "graph/fusion.hpp"
#include "kernels/kernel_rewrite.hpp"
#include "support/command.hpp"

namespace accel::tests {
namespace {

class Architectures : public PythonTest {
 protected:
  void expect_like_pytorch(const Words& names) {
    Words words{"python", PROJECT_FOLDER "/tests/exported/architectures.py"};
    words.insert(words.end(), names.begin(), names.end());
    ASSERT_TRUE(succeeded(
        testing::run(words, {.timeout = std::chrono::minutes(8), .directory = temp_dir()})));
    for (const std::string& name : names) {
      SCOPED_TRACE(name);
      EXPECT_NO_THROW(compare(name));
      SCOPED_TRACE("compiled");
      const detail::RewriteScope compiled(std::make_shared<detail::Rewrites>(
          std::vector{detail::make_kernel_rewrite(detail::KernelUse::Float32)}));
      EXPECT_NO_THROW(compare(name));
    }
  }

  [[nodiscard]] int64_t count_fused(const std::string& name, const std::string& function) const {
    const auto program = detail::read_exported_program(
        std::make_shared<detail::InputFile>(temp_dir() / (name + ".pt2")));
    return std::ranges::count(detail::compiled(program.graph).nodes, "accel::" + function,
                              &detail::Node::target);
  }

  void compare(const std::string& name) {
    const auto second = temp_dir() / (name + "_eval.pt2");
    ExportedModel net(temp_dir() / (name + ".pt2"), {.eval_program = exists(second) ? second : ""});
    const std::string bytes = read_file(temp_dir() / (name + ".pt"));
    const c10::IValue cases = torch::pickle_load({bytes.begin(), bytes.end()});
    for (const c10::IValue& one : cases.toListRef()) {
      std::map<std::string, at::Tensor> expected;
      NamedInputs inputs;
      for (const auto& entry : one.toGenericDict()) {
        const std::string& key = entry.key().toStringRef();
        (key.starts_with("input ") ? inputs[key.substr(6)] : expected[key]) =
            entry.value().toTensor();
      }
      const auto actual = record(net, inputs);
      ASSERT_EQ(actual.size(), expected.size());
      for (const auto& [key, tensor] : expected) {
        const double scale = tensor.numel() > 0 ? tensor.abs().max().item<double>() : 0;
        EXPECT_TRUE(close(actual.at(key), tensor, 1e-5 * std::max(scale, 1.0))) << key;
      }
    }
  }

  static std::map<std::string, at::Tensor> record(ExportedModel& net, const NamedInputs& inputs) {
    std::map<std::string, at::Tensor> found;
    torch::manual_seed(1);
    net->zero_grad();
    net->train();
    const auto outputs = net->forward_all(inputs);
    outputs[0].sin().sum().backward();
    for (size_t index = 0; index < outputs.size(); ++index)
      found[fmt::format("output {}", index)] = outputs[index];
    for (const auto& weight : net->named_parameters()) {
      if (weight->grad().defined()) found["gradient " + weight.key()] = weight->grad();
    }
    net->eval();
    found["evaluated"] = net(inputs);
    for (const auto& buffer : net->named_buffers()) found["buffer " + buffer.key()] = *buffer;
    return found;
  }
};

TEST_F(Architectures, OfSeveralKindsMatchPyTorch) {
  expect_like_pytorch({"llama", "mixtral", "resnet", "unet", "recurrent", "routed", "unusual"});
  EXPECT_EQ(count_fused("llama", "rms_norm"), 5);
  EXPECT_EQ(count_fused("llama", "rotary"), 4);
  EXPECT_EQ(count_fused("llama", "gate"), 2);
  EXPECT_EQ(count_fused("resnet", "channels_last"), 8);
}

TEST_F(Architectures, OfManyKindsMatchPyTorch) {
  ACCEL_REQUIRE_SLOW();
  expect_like_pytorch({"gpt2", "gemma2", "gpt_neox", "bert", "deberta", "t5", "bart", "whisper",
                       "wav2vec2", "vit", "convnext", "swin", "mobilenet"});
  EXPECT_EQ(count_fused("gpt2", "tanh_gelu"), 2);
}

TEST_F(Architectures, OfDiffusersMatchPyTorch) {
  ACCEL_REQUIRE_SLOW();
  if (run({"python", "-c", "import diffusers"}).exit_code != 0) GTEST_SKIP() << "needs diffusers";
  expect_like_pytorch({"diffusers_unet"});
}

}  // namespace
}  // namespace accel::tests
