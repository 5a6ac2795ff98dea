// Trains a small byte-level GPT on a text file, then lets it write.
//
//     accel launch --num_processes 2 gpt [--data FILE] [--steps N]
#include <accel/accelerator.hpp>

#include <fmt/format.h>

#include <filesystem>
#include <fstream>
#include <iostream>

#include "flags.hpp"
#include "gpt_model.hpp"

namespace {

constexpr example::GptSize size{.context = 48, .width = 96, .heads = 4, .layers = 2};

torch::Tensor read_bytes(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file || std::filesystem::is_directory(path)) throw std::runtime_error("cannot read " + path);
  const std::vector<uint8_t> bytes(std::istreambuf_iterator<char>(file), {});
  if (std::ssize(bytes) <= size.context) {
    throw std::runtime_error(fmt::format("{} has {} bytes; training needs more than {}", path,
                                         bytes.size(), size.context));
  }
  return torch::tensor(bytes, torch::kByte);
}

std::string write_sample(example::Gpt model, torch::Tensor tokens) {
  constexpr int length = 300;
  constexpr double temperature = 0.6;
  const torch::NoGradGuard no_grad;
  for (int count = 0; count < length; ++count) {
    const auto logits = model(tokens.slice(0, -size.context).unsqueeze(0))[0][-1];
    tokens = torch::cat({tokens, (logits / temperature).softmax(0).multinomial(1)});
  }
  std::string text;
  for (const auto& token : tokens.unbind()) {
    const auto byte = token.item<int>();
    const bool is_control = (byte < ' ' && byte != '\n') || byte == 0x7f;
    text += is_control ? ' ' : static_cast<char>(byte);
  }
  return text;
}

void train(const example::Flags& flags) {
  accel::Accelerator accelerator;
  accel::set_seed(0);
  const auto text = read_bytes(flags.text("--data"));
  const int64_t steps = flags.count("--steps");

  example::Gpt gpt(size);
  torch::optim::AdamW adamw(gpt->parameters(), 6e-3);
  accel::CosineDecayLR cosine(adamw, {.total_steps = steps, .warmup_steps = steps / 20});
  // Each row is a stretch of the text and the byte that follows it. Long texts get fewer rows.
  const auto rows = text.unfold(0, size.context + 1, 1 + (text.numel() >> 22));
  auto [model, optimizer, scheduler, loader] = accelerator.prepare(
      gpt, adamw, cosine, accel::DataLoader(rows, {.batch_size = 12, .shuffle = true}));
  accelerator.print(fmt::format("Training on {} bytes with {} ranks (transport: {})", text.numel(),
                                accelerator.num_processes(), accelerator.state().backend));

  std::optional<accel::ProgressBar> bar(accel::ProgressBarOptions{.total = steps});
  for (int64_t step = 0; step < steps;) {
    for (const auto& batch : loader) {
      const auto scope = accelerator.accumulate();
      const auto tokens = batch.to(torch::kLong);
      const auto loss = example::token_loss(model(tokens.slice(1, 0, -1)), tokens.slice(1, 1));
      accelerator.backward(loss);
      accelerator.clip_grad_norm_(model->parameters(), 1.0);
      optimizer.step();
      scheduler.step();
      optimizer.zero_grad();
      if (!accelerator.sync_gradients()) continue;

      const auto mean_loss = accelerator.reduce(loss, accel::Reduction::Mean).item<double>();
      ++step;
      bar->set_postfix(fmt::format("loss {:.3f}", mean_loss));
      bar->update();
      if (step == steps) break;
    }
  }
  bar.reset();
  const auto prompt =
      text.narrow(0, text.numel() / 2, size.context / 4).to(accelerator.device(), torch::kLong);
  if (accelerator.is_main_process()) accelerator.print("\nSample:\n" + write_sample(gpt, prompt));
}

}  // namespace

int main(int argc, char** argv) try {
  train(example::Flags(std::span(argv, argc), {{"--data", DEFAULT_TEXT}, {"--steps", "1000"}}));
} catch (const std::exception& error) {
  std::cerr << std::string(error.what()) + "\n";
  return 1;
}
