// The model of the tests of the C interface, and its training in plain LibTorch.
#pragma once

#include <torch/script.h>

#include "support/checks.hpp"

namespace accel::tests::foreign {

/// Maps 3 features to 4, in float64.
inline torch::jit::Module make_script() {
  torch::jit::Module net("Net");
  net.register_attribute("training", c10::BoolType::get(), true);
  const auto waves = [](int64_t rows, int64_t columns) {
    return at::arange(rows * columns, at::kDouble).sin().view({rows, columns}).requires_grad_();
  };
  net.register_parameter("first", waves(6, 3), false);
  net.register_parameter("second", waves(4, 6), false);
  net.define(R"(
def forward(self, x):
    return torch.tanh(x.matmul(self.first.t())).matmul(self.second.t())
)");
  return net;
}

struct Plain {
  torch::jit::Module net = make_script();
  std::vector<at::Tensor> weights{net.attr("first").toTensor(), net.attr("second").toTensor()};

  at::Tensor operator()(const at::Tensor& x) { return net.forward({x}).toTensor(); }

  static double step(torch::optim::Optimizer& optimizer, const at::Tensor& loss) {
    loss.backward();
    optimizer.step();
    optimizer.zero_grad();
    return loss.item<double>();
  }
};

/// Whether `folder` holds the weights that host.c and host.f90 should reach. At each step they
/// train on 6 rows, whose elements are the sines, and whose targets the cosines, of their index
/// plus the step.
inline AssertionResult has_trained_as_the_hosts(const std::filesystem::path& folder, int steps) {
  Plain plain;
  torch::optim::SGD sgd(plain.weights, torch::optim::SGDOptions(0.1).momentum(0.9));
  for (int step = 0; step < steps; ++step) {
    const at::Tensor x = (at::arange(18, at::kDouble) + step).sin().view({6, 3});
    Plain::step(sgd,
                at::mse_loss(plain(x), (at::arange(24, at::kDouble) + step).cos().view({6, 4})));
  }
  Plain loaded;
  load_checkpoint_in_model(loaded.net, folder);
  const auto first = close(loaded.weights[0], plain.weights[0]);
  return first ? close(loaded.weights[1], plain.weights[1]) : first;
}

}  // namespace accel::tests::foreign
