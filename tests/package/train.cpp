// The README's program. It fails unless it learns.
#include <accel/accelerator.hpp>

int main() try {
  accel::Accelerator accelerator({.gradient_accumulation_steps = 2});
  accel::set_seed(0);
  const auto inputs = torch::randn({512, 4});
  const torch::data::Example<> dataset(inputs, inputs.sum(1, /*keepdim=*/true));

  const torch::nn::Linear net(4, 1);
  torch::optim::SGD sgd(net->parameters(), 0.1);
  auto [model, optimizer, loader] = accelerator.prepare(
      net, sgd, accel::DataLoader(dataset, {.batch_size = 16, .shuffle = true}));

  while (loader.epoch() < 5) {
    for (const auto& batch : loader) {
      const auto scope = accelerator.accumulate();
      accelerator.backward(torch::mse_loss(model(batch.data), batch.target));
      optimizer.step();
      optimizer.zero_grad();
    }
  }
  return (net->weight - 1).abs().max().item<double>() < 0.01 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
