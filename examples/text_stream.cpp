// Trains a small byte-level GPT on a stream of text files, with one sample per line.
//
//     accel launch --num_processes 2 text_stream [--data FOLDER] [--epochs N] [--output FOLDER]
//
// It ends with the same weights on any number of ranks that divides the batch. On SIGTERM it saves
// and stops. Started again, it goes on from its last checkpoint. bucketed_lines.hpp has the stream.
#include <accel/accelerator.hpp>

#include <fmt/format.h>

#include <iostream>

#include "bucketed_lines.hpp"
#include "flags.hpp"
#include "gpt_model.hpp"

namespace {

constexpr example::BucketSizes buckets{.longest_line = 127, .batch = 12, .pool = 8};
constexpr int64_t ignore_index = -100;  // The default of cross_entropy.

// The model predicts each byte of a line, and then its end, from what came before.
torch::data::Example<> pad_lines(const std::vector<std::string>& lines) {
  std::vector<torch::Tensor> inputs;
  std::vector<torch::Tensor> targets;
  for (const std::string& line : lines) {
    const std::string text = '\n' + line + '\n';
    const auto tokens = torch::tensor(std::vector<uint8_t>(text.begin(), text.end()), torch::kLong);
    inputs.push_back(tokens.slice(0, 0, -1));
    targets.push_back(tokens.slice(0, 1));
  }
  return {torch::pad_sequence(inputs, /*batch_first=*/true),
          torch::pad_sequence(targets, /*batch_first=*/true, ignore_index)};
}

void train_on_lines(const example::Flags& flags) {
  accel::Accelerator accelerator({.project_dir = flags.text("--output"), .total_limit = 2});
  accel::set_seed(0);
  const accel::Logger logger("text_stream");
  const int64_t epochs = flags.count("--epochs");
  const int64_t save_every = flags.count("--save_every");

  example::Gpt gpt(
      example::GptSize{.context = buckets.longest_line + 1, .width = 48, .heads = 2, .layers = 2});
  if (flags.number("--float64") != 0) gpt->to(torch::kDouble);
  torch::optim::AdamW adamw(gpt->parameters(), torch::optim::AdamWOptions(1e-3).eps(1e-5));
  // Rank 0 reads the stream, and divides each group of lines among the ranks.
  auto [model, optimizer, loader] = accelerator.prepare(
      gpt, adamw,
      accel::DataLoader(example::BucketedLines(example::list_files(flags.text("--data")), buckets),
                        {.batch_size = buckets.batch, .split_batches = true, .num_workers = 1},
                        pad_lines));
  int64_t step = 0;
  int64_t lines = 0;  // These three are sums over the epoch so far, and over all ranks.
  int64_t tokens = 0;
  double loss_sum = 0;
  accelerator.register_for_checkpointing(step, lines, tokens, loss_sum);
  if (accelerator.resume()) logger.info("resumed after step", step);

  while (loader.epoch() < epochs) {
    for (const auto& batch : loader) {
      // For a result of cross_entropy, `backward` weighs each rank by its targets that count.
      const auto loss = example::token_loss(model(batch.data), batch.target);
      accelerator.backward(loss);
      optimizer.step();
      optimizer.zero_grad();

      const auto lengths = batch.target.ne(ignore_index).sum(1);
      const auto all_lengths = accelerator.gather_for_metrics(lengths);
      lines += all_lengths.size(0);
      tokens += all_lengths.sum().item<int64_t>();
      loss_sum += accelerator.reduce(loss.detach() * lengths.sum()).item<double>();

      const bool stops = accelerator.should_stop();
      if (++step % save_every == 0 || stops) accelerator.save_state();
      if (stops) return logger.info("stopped after step", step, "and will resume there");
    }
    if (lines == 0) throw std::runtime_error(flags.text("--data") + " holds no text");
    accelerator.print(fmt::format("epoch {}: {} lines, {} tokens, loss {:.4f}", loader.epoch(),
                                  lines, tokens, loss_sum / static_cast<double>(tokens)));
    lines = tokens = 0;
    loss_sum = 0;
  }
  accelerator.save_state();
  accelerator.save_model(model, accelerator.project_dir() / "model");
}

}  // namespace

int main(int argc, char** argv) try {
  train_on_lines(example::Flags(std::span(argv, argc), {{"--data", DEFAULT_FOLDER},
                                                        {"--epochs", "2"},
                                                        {"--save_every", "100"},
                                                        {"--float64", "0"},
                                                        {"--output", "runs/text_stream"}}));
} catch (const std::exception& error) {
  std::cerr << std::string(error.what()) + "\n";
  return 1;
}
