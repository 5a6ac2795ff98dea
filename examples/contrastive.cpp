// Trains two towers to match images with their captions, as CLIP does, on generated pairs.
//
//     accel launch --num_processes 2 contrastive [--epochs N] [--output FOLDER]
//
// It ends with the same weights on any number of ranks that divides the batch. Started again, it
// goes on from its last checkpoint.
#include <accel/accelerator.hpp>

#include <fmt/format.h>

#include <iostream>

#include "flags.hpp"

namespace {

using Pairs = torch::data::Example<>;  // `data` holds the images, and `target` the captions.

constexpr int64_t image_width = 48;
constexpr int64_t caption_width = 32;
constexpr int64_t pairs_per_batch = 48;  // Over all ranks.
constexpr int64_t held_out_pairs = 500;

// An image and its caption are two noisy views of one hidden vector.
Pairs make_pairs(int64_t count, torch::Dtype dtype) {
  const auto hidden = torch::randn({count, 8}, dtype);
  const auto view = [&](int64_t width) {
    return hidden.matmul(torch::randn({8, width}, dtype) / 2).tanh() +
           0.1 * torch::randn({count, width}, dtype);
  };
  return {view(image_width), view(caption_width)};
}

torch::nn::Sequential make_tower(int64_t width) {
  return torch::nn::Sequential{torch::nn::Linear(width, 64), torch::nn::GELU(),
                               torch::nn::Linear(64, 16)};
}

struct TwoTowersImpl : torch::nn::Module {
  /// Embeds both sides, so that their dot products are cosines divided by the temperature.
  Pairs forward(const Pairs& pairs) {
    using torch::nn::functional::normalize;
    return {normalize(images->forward(pairs.data)) / log_temperature.exp(),
            normalize(captions->forward(pairs.target))};
  }

  torch::nn::Sequential images = register_module("images", make_tower(image_width));
  torch::nn::Sequential captions = register_module("captions", make_tower(caption_width));
  torch::Tensor log_temperature = register_parameter("log_temperature", torch::full({1}, -1.0));
};
TORCH_MODULE(TwoTowers);

// Each image must pick its own caption from the batch, and each caption its own image.
torch::Tensor contrastive_loss(const Pairs& embedded) {
  using torch::nn::functional::cross_entropy;
  const auto logits = embedded.data.matmul(embedded.target.t());
  const auto own = torch::arange(logits.size(0), logits.device());
  return (cross_entropy(logits, own) + cross_entropy(logits.t(), own)) / 2;
}

// Prints how many images are closer to their own caption than to any other.
void evaluate_retrieval(const accel::Accelerator& accelerator,
                        const accel::PreparedModel<TwoTowers>& model,
                        const accel::DataLoader<Pairs>& loader, int64_t epoch) {
  const torch::NoGradGuard no_grad;
  std::vector<torch::Tensor> images;
  std::vector<torch::Tensor> captions;
  for (const auto& batch : loader) {
    const Pairs embedded = model(batch);
    images.push_back(embedded.data);
    captions.push_back(embedded.target);
  }
  const Pairs all = accelerator.gather_for_metrics(Pairs(torch::cat(images), torch::cat(captions)));
  const auto closest = all.data.matmul(all.target.t()).argmax(1).cpu();
  const auto found = closest.eq(torch::arange(closest.size(0))).sum().item<int64_t>();
  accelerator.print(
      fmt::format("epoch {}: {} of {} images find their caption", epoch, found, closest.size(0)));
}

void train_towers(const example::Flags& flags) {
  accel::Accelerator accelerator({.project_dir = flags.text("--output"), .total_limit = 2});
  accel::set_seed(0);
  const int64_t count = flags.count("--pairs");
  const int64_t epochs = flags.count("--epochs");
  const int64_t save_every = flags.count("--save_every");
  const auto dtype = flags.number("--float64") != 0 ? torch::kDouble : torch::kFloat;

  const Pairs pairs = make_pairs(count + held_out_pairs, dtype);
  TwoTowers towers;
  towers->to(dtype);
  torch::optim::SGD sgd(towers->parameters(), torch::optim::SGDOptions(0.02).momentum(0.9));
  auto [model, optimizer, training, held_out] = accelerator.prepare(
      towers, sgd,
      accel::DataLoader(Pairs(pairs.data.slice(0, 0, count), pairs.target.slice(0, 0, count)),
                        {.batch_size = pairs_per_batch, .shuffle = true, .split_batches = true}),
      accel::DataLoader(Pairs(pairs.data.slice(0, count), pairs.target.slice(0, count)),
                        {.batch_size = 64}));
  int64_t step = 0;
  accelerator.register_for_checkpointing(step);
  if (accelerator.resume()) accel::Logger("contrastive").info("resumed after step", step);

  while (training.epoch() < epochs) {
    for (const auto& batch : training) {
      // All ranks' pairs are the negatives, and gradients flow back to the rank of each.
      accelerator.backward(contrastive_loss(accelerator.gather(model(batch))));
      optimizer.step();
      optimizer.zero_grad();
      if (++step % save_every == 0) accelerator.save_state();
    }
    evaluate_retrieval(accelerator, model, held_out, training.epoch());
  }
  accelerator.save_state();
  accelerator.save_model(model, accelerator.project_dir() / "model");
}

}  // namespace

int main(int argc, char** argv) try {
  train_towers(example::Flags(std::span(argv, argc), {{"--pairs", "2000"},
                                                      {"--epochs", "5"},
                                                      {"--save_every", "50"},
                                                      {"--float64", "0"},
                                                      {"--output", "runs/contrastive"}}));
} catch (const std::exception& error) {
  std::cerr << std::string(error.what()) + "\n";
  return 1;
}
