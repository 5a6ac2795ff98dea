// Mixed precision beside the real PyTorch and Accelerate.
#include "support/command.hpp"

namespace accel::tests {
namespace {

class PythonPeers : public PythonTest {
 protected:
  std::vector<at::Tensor> compute(const std::string& what) {
    EXPECT_TRUE(succeeded(run({"python", PROJECT_FOLDER "/tests/training/python_peers.py", what})));
    const std::string bytes = read_file(temp_dir() / "result.pt");
    std::vector<at::Tensor> tensors;
    const auto list = torch::pickle_load({bytes.begin(), bytes.end()});
    for (const auto& item : list.toListRef()) tensors.push_back(item.toTensor());
    return tensors;
  }
};

TEST_F(PythonPeers, TheScalerScalesAndSkipsAsPyTorchsDoes) {
  const auto peer = compute("scaler");
  Accelerator accelerator({.mixed_precision = PrecisionType::FP16,
                           .scaler = {.growth_interval = 3, .backoff_factor = 0.7}});
  const auto weight = torch::zeros({1}, at::requires_grad());
  torch::optim::SGD sgd({weight}, 1.0);
  const auto optimizer = accelerator.prepare(sgd);
  for (int64_t step = 0; step < peer[0].numel(); ++step) {
    const bool overflows = peer[0][step].item<bool>();
    accelerator.backward(weight.sum() * (overflows ? std::numeric_limits<double>::infinity() : 1));
    optimizer.step();
    optimizer.zero_grad();
    ASSERT_EQ(accelerator.optimizer_step_was_skipped(), overflows);
    ASSERT_EQ(accelerator.scaler().get_scale(), peer[1][step].item<double>()) << "step " << step;
    ASSERT_EQ(weight.item<double>(), peer[2][step].item<double>()) << "step " << step;
  }
}

TEST_F(PythonPeers, Bf16FollowsAccelerateCloserThanFloat32Can) {
  using namespace torch::nn;
  const auto peer = compute("bf16");
  const auto train = [&](PrecisionType precision) {
    Accelerator accelerator({.gradient_accumulation_steps = 2, .mixed_precision = precision});
    Sequential net(Linear(16, 32), LayerNorm(std::vector<int64_t>{32}), GELU(), Linear(32, 5));
    utils::vector_to_parameters(peer[2].clone(), net->parameters());
    torch::optim::SGD sgd(net->parameters(), torch::optim::SGDOptions(0.1).momentum(0.9));
    const auto [model, optimizer] = accelerator.prepare(net, sgd);
    for (int64_t index = 0; index < peer[0].size(0); ++index) {
      const auto scope = accelerator.accumulate();
      accelerator.backward(functional::cross_entropy(model(peer[0][index]), peer[1][index]));
      optimizer.step();
      optimizer.zero_grad();
    }
    return utils::parameters_to_vector(net->parameters());
  };
  constexpr double tolerance = 1e-5;
  const auto in_bf16 = close(train(PrecisionType::BF16), peer[3], tolerance);
  const auto in_float32 = close(train(PrecisionType::NO), peer[3], tolerance);
  EXPECT_TRUE(in_bf16);
  EXPECT_FALSE(in_float32);
  fmt::print("bf16 is {}\nfloat32 is {}\n", in_bf16.message(), in_float32.message());
}

}  // namespace
}  // namespace accel::tests
