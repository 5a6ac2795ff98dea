// Trains a 784-512-256-10 MLP on Fashion-MNIST, and counts each test image once.
//
//     accel launch --num_processes 2 fashion_mnist [--data FOLDER] [--epochs N]
#include <accel/accelerator.hpp>

#include <fmt/format.h>

#include <chrono>
#include <iostream>

#include "flags.hpp"
#include "idx.hpp"

namespace {

torch::data::Example<> read_split(const std::filesystem::path& folder, const std::string& split) {
  // The training set's mean and standard deviation.
  constexpr double mean = 0.286;
  constexpr double deviation = 0.353;
  const auto pixels = example::read_idx(folder / (split + "-images-idx3-ubyte"));
  return {pixels.flatten(1).to(torch::kFloat).div_(255).sub_(mean).div_(deviation),
          example::read_idx(folder / (split + "-labels-idx1-ubyte")).to(torch::kLong)};
}

void train(const example::Flags& flags) {
  using namespace torch::nn;
  accel::Accelerator accelerator;
  accel::set_seed(0);
  const int64_t epochs = flags.count("--epochs");

  Sequential mlp(Linear(784, 512), ReLU(), Linear(512, 256), ReLU(), Linear(256, 10));
  torch::optim::AdamW adamw(mlp->parameters(), 1e-3);
  auto [model, optimizer, train_loader, test_loader] = accelerator.prepare(
      mlp, adamw,
      accel::DataLoader(read_split(flags.text("--data"), "train"),
                        {.batch_size = 64, .shuffle = true}),
      accel::DataLoader(read_split(flags.text("--data"), "t10k"), {.batch_size = 256}));
  const int64_t window = accelerator.gradient_accumulation_steps();
  const int64_t updates_per_epoch = (train_loader.size() + window - 1) / window;
  accel::CosineDecayLR cosine(adamw, {.total_steps = epochs * updates_per_epoch});
  auto scheduler = accelerator.prepare(cosine);

  const auto start = std::chrono::steady_clock::now();
  while (train_loader.epoch() < epochs) {
    auto total_loss = torch::zeros({}, accelerator.device());
    for (const auto& batch : train_loader) {
      const auto scope = accelerator.accumulate();
      const auto loss = functional::cross_entropy(model(batch.data), batch.target);
      accelerator.backward(loss);
      optimizer.step();
      scheduler.step();
      optimizer.zero_grad();
      total_loss += loss.detach();
    }
    const auto mean_loss =
        accelerator.reduce(total_loss / train_loader.size(), accel::Reduction::Mean);
    accelerator.print(
        fmt::format("epoch={} loss={:.4f}", train_loader.epoch(), mean_loss.item<double>()));
  }
  const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;

  const torch::NoGradGuard no_grad;
  std::vector<torch::Tensor> hits;
  for (const auto& batch : test_loader) {
    hits.push_back(accelerator.gather_for_metrics(model(batch.data).argmax(1) == batch.target));
  }
  const auto correct = torch::cat(hits).to(torch::kDouble);
  accelerator.print(fmt::format("images={} accuracy={:.2f} seconds={:.2f}", correct.numel(),
                                100 * correct.mean().item<double>(), time.count()));
}

}  // namespace

int main(int argc, char** argv) try {
  train(example::Flags(std::span(argv, argc),
                       {{"--data", "/usr/share/datasets/fashion-mnist"}, {"--epochs", "5"}}));
} catch (const std::exception& error) {
  std::cerr << std::string(error.what()) + "\n";
  return 1;
}
