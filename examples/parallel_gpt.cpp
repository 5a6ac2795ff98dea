// Teaches a small GPT to count. It prints the same losses on any mesh:
//
//     parallel_gpt
//     accel launch --num_processes 8 --pp_size 2 --tp_size 2 --dp_shard_size 2 parallel_gpt
#include <accel/accelerator.hpp>

#include <fmt/format.h>

#include <iostream>

#include "parallel_gpt_model.hpp"

int main() try {
  constexpr example::GptSize size{.context = 16, .width = 32, .heads = 4, .layers = 4};
  accel::Accelerator accelerator;
  accel::set_seed(0);
  const auto rows = (torch::arange(128).unsqueeze(1) + torch::arange(size.context + 1)) % 32;
  const torch::data::Example<> dataset(rows.slice(1, 0, -1), rows.slice(1, 1));

  const auto net = example::make_parallel_gpt(size);
  torch::optim::AdamW adamw(example::distinct_parameters(*net), 1e-2);
  auto [model, optimizer, loader] = accelerator.prepare(
      net, adamw,
      accel::DataLoader(dataset, {.batch_size = 16, .shuffle = true, .split_batches = true}));
  const auto loss_fn = [&](const torch::Tensor& logits, const torch::Tensor& target) {
    return accel::vocab_parallel_cross_entropy(logits, target, size.vocabulary);
  };

  while (loader.epoch() < 4) {
    torch::Tensor loss;
    for (const auto& batch : loader) {
      loss = accelerator.pipeline_step(model, batch, loss_fn);
      accelerator.clip_grad_norm_(net->parameters(), 1.0);
      optimizer.step();
      optimizer.zero_grad();
    }
    const auto mean = accelerator.reduce(loss, accel::Reduction::Mean).item<double>();
    accelerator.print(fmt::format("epoch {}: loss {:.4f}", loader.epoch(), mean));
  }
} catch (const std::exception& error) {
  std::cerr << std::string(error.what()) + "\n";
  return 1;
}
