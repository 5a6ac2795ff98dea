// The program that `accel test` launches. Each rank also trains a twin on all ranks' data, in plain
// LibTorch, and the two must agree.
#include <accel/accelerator.hpp>

#include <fmt/format.h>

namespace {

torch::nn::Sequential make_model(uint64_t seed) {
  using namespace torch::nn;
  torch::manual_seed(seed);
  Sequential model(Linear(8, 32), Tanh(), Linear(32, 1));
  model->to(torch::kDouble);
  return model;
}

double difference_from_one_process(accel::Accelerator& accelerator) {
  constexpr int64_t updates = 20;
  constexpr int64_t batch_size = 4;
  const int64_t rows_per_update =
      batch_size * accelerator.num_processes() * accelerator.gradient_accumulation_steps();
  auto twin = make_model(0);
  twin->to(accelerator.device());
  const auto inputs =
      torch::randn({updates * rows_per_update, 8}, torch::kDouble).to(accelerator.device());
  const auto loss_of = [](const torch::Tensor& output, const torch::Tensor& input) {
    return torch::mse_loss(output, input.sum(1, true).sin());
  };
  const auto settings = torch::optim::SGDOptions(0.05).momentum(0.9);

  torch::optim::SGD plain(twin->parameters(), settings);
  for (const auto& batch : inputs.split(rows_per_update)) {
    loss_of(twin->forward(batch), batch).backward();
    plain.step();
    plain.zero_grad();
  }

  auto net = make_model(accelerator.process_index());
  torch::optim::SGD sgd(net->parameters(), settings);
  auto [model, optimizer, loader] =
      accelerator.prepare(net, sgd, accel::DataLoader(inputs, {.batch_size = batch_size}));
  for (const auto& batch : loader) {
    const auto scope = accelerator.accumulate();
    accelerator.backward(loss_of(model(batch), batch));
    optimizer.step();
    optimizer.zero_grad();
  }
  using torch::nn::utils::parameters_to_vector;
  const auto gap =
      parameters_to_vector(net->parameters()) - parameters_to_vector(twin->parameters());
  return accelerator.gather(gap).abs().max().item<double>();
}

}  // namespace

int main() try {
  accel::Accelerator accelerator({.gradient_clipping = 0});
  const double difference = difference_from_one_process(accelerator);
  const bool passed = difference < 1e-10;
  accelerator.on_main_process([&] {
    fmt::print("{}: {} ranks over {} trained on {} to within {:.1e} of one process\n",
               passed ? "Passed" : "FAILED", accelerator.num_processes(),
               accelerator.state().backend, c10::DeviceTypeName(accelerator.device().type(), true),
               difference);
  });
  return passed ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << std::string(error.what()) + '\n';
  return 1;
}
