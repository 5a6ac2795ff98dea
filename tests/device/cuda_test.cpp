// What only a real GPU can show.
#include <nlohmann/json.hpp>

#include "device/gpus.hpp"
#include "support/training.hpp"
#include "torch_internals/autograd.hpp"
#include "tuning/fp8.hpp"

namespace accel::tests {
namespace {

class Cuda : public RankTest {
 protected:
  void SetUp() override {
    if (!device().is_cuda()) GTEST_SKIP() << "needs a GPU";
  }
};

TEST_F(Cuda, MultipliesInFp8AsCpusEmulateIt) {
  ACCEL_REQUIRE_FP8();
  const auto products_on = [](c10::Device place) {
    torch::manual_seed(0);
    const at::Tensor input = at::randn({3, 7, 50}).to(place).requires_grad_();
    const at::Tensor weight = at::randn({19, 50}).to(place).requires_grad_();
    const at::Tensor output = detail::fp8_linear(input, weight, at::kBFloat16, {});
    output.backward(at::randn({3, 7, 19}).to(output.options()));
    return Weights{output.to(at::kFloat), input.grad(), weight.grad()};
  };
  const Weights expected = products_on(at::kCPU);
  const Weights actual = products_on(device());
  for (size_t index = 0; index < expected.size(); ++index) {
    const double one_bf16_step = expected[index].abs().max().item<double>() / 128;
    EXPECT_TRUE(close(actual[index], expected[index], one_bf16_step)) << index;
  }
}

TEST_F(Cuda, CapturesCudnnsLayers) {
  namespace nn = torch::nn;
  struct Net : nn::Module {
    at::Tensor forward(const at::Tensor& x) { return std::get<0>(lstm(norm(filter(x)))); }

    nn::Conv1d filter = register_module("filter", nn::Conv1d(3, 4, 3));
    nn::BatchNorm1d norm = register_module("norm", nn::BatchNorm1d(4));
    nn::LSTM lstm = register_module("lstm", nn::LSTM(nn::LSTMOptions(6, 5).num_layers(2)));
  };
  const auto train = [&](bool compile) {
    restart({.sync_batch_norm = false, .compile = compile});
    set_seed(0);
    const auto net = std::make_shared<Net>();
    const auto sgd = make_sgd(net->parameters());
    const auto [model, optimizer] = accelerator->prepare(net, *sgd);
    for (int step = 0; step < 6; ++step) {
      const at::Tensor loss = model(on_device(at::randn({7, 3, 8}))).sin().mean();
      EXPECT_EQ(detail::has_node(loss, "Replayed"), compile && step >= 2);
      accelerator->backward(loss);
      optimizer.step();
      optimizer.zero_grad();
    }
    return accelerator->get_state_dict(model).values();
  };
  const Weights plain = train(false);
  EXPECT_TRUE(match(train(true), plain, 1e-5));
}

TEST_F(Cuda, PinsHostMemory) {
  EXPECT_TRUE(detail::host_memory_for(device(), 1 << 20).is_pinned());
}

TEST_F(Cuda, ShowsKernelsInAProfile) {
  const detail::TemporaryFolder folder;
  {
    const auto scope = accelerator->profile({.output_trace_dir = folder.path()});
    EXPECT_EQ(on_device(at::ones({8})).sum().item<double>(), 8);
  }
  const auto trace =
      nlohmann::json::parse(read_file(folder.path() / fmt::format("profile_{}.json", rank)));
  EXPECT_TRUE(std::ranges::any_of(trace.at("traceEvents"), [](const nlohmann::json& event) {
    return event.value("cat", "") == "kernel";
  }));
}

TEST_F(Cuda, FindsABatchSizeThatFits) {
  const auto model = accelerator->prepare(torch::nn::Linear(1024, 1024));
  constexpr int64_t terabyte_of_rows = int64_t{1} << 28;
  std::vector<int64_t> tried;
  accelerator->find_executable_batch_size(
      [&](int64_t size) {
        tried.push_back(size);
        const int64_t rows = tried.size() == 1 && rank == ranks - 1 ? terabyte_of_rows : size;
        accelerator->backward(model(at::ones({rows, 1024}, at::device(device()))).mean());
      },
      8);
  ASSERT_EQ(tried.size(), 2U);
  EXPECT_LT(tried[1], 8);
}

}  // namespace
}  // namespace accel::tests
