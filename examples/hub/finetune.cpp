// Fine-tunes a language model that was written in Python. docs/exported-models.md walks through it.
//
//     python export.py book.txt data
//     accel launch --num_processes 2 --project_dir run finetune_hub --data data
//
// With `--lora_rank 8` it trains an adapter instead. `accel launch --quantize_frozen nf4` then
// keeps the model in 4 bits.
#include <accel/accelerator.hpp>

#include <fmt/format.h>

#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>

#include "../flags.hpp"

namespace {

using Model = accel::PreparedModel<accel::ExportedModel>;

struct Text {
  torch::Tensor tokens;
  std::vector<std::string> pieces;  // Of each token.
};

Text read_text(const std::filesystem::path& path, int64_t context) {
  std::ifstream file(path);
  if (!file) throw std::runtime_error("cannot read " + path.string() + ". Run export.py first.");
  const auto json = nlohmann::json::parse(file);
  const auto tokens = json.at("tokens").get<std::vector<int64_t>>();
  if (std::ssize(tokens) <= 2 * context) {
    throw std::runtime_error(fmt::format("the text has {} tokens; training needs more than {}",
                                         tokens.size(), 2 * context));
  }
  return {torch::tensor(tokens), json.at("pieces").get<std::vector<std::string>>()};
}

torch::Tensor next_token_loss(const Model& model, const torch::Tensor& rows) {
  const auto logits = model(rows.slice(1, 0, -1));
  return torch::nn::functional::cross_entropy(logits.flatten(0, 1), rows.slice(1, 1).flatten());
}

double evaluate(const Model& model, const torch::Tensor& rows) {
  const torch::NoGradGuard no_grad;
  model->eval();
  const auto loss = next_token_loss(model, rows).item<double>();
  model->train();
  return loss;
}

std::string continue_text(const Model& model, torch::Tensor tokens, const Text& text,
                          int64_t context) {
  constexpr int length = 40;
  constexpr double temperature = 0.7;
  const torch::NoGradGuard no_grad;
  model->eval();
  for (int count = 0; count < length; ++count) {
    const auto logits = model(tokens.slice(0, -context).unsqueeze(0))[0][-1];
    const auto known = logits.slice(0, 0, std::ssize(text.pieces));
    tokens = torch::cat({tokens, (known / temperature).softmax(0).multinomial(1)});
  }
  std::string written;
  for (const auto& token : tokens.unbind()) written += text.pieces.at(token.item<int64_t>());
  return written;
}

void finetune(const example::Flags& flags) {
  accel::Accelerator accelerator;
  accel::set_seed(0);
  const std::filesystem::path data = flags.text("--data");
  const int64_t context = flags.count("--context");
  const Text text = read_text(data / "text.json", context);

  const accel::ExportedModel net(data / "model.pt2");
  const auto lora_rank = static_cast<int64_t>(flags.number("--lora_rank"));
  if (lora_rank > 0)
    accel::add_lora(net, {.r = lora_rank, .target_pattern = flags.text("--lora_targets")});
  const auto windows = text.tokens.unfold(0, context + 1, context);
  const int64_t held_out = std::clamp<int64_t>(windows.size(0) / 10, 1, 8);
  torch::optim::AdamW adamw(net->parameters(), flags.number("--learning_rate"));
  auto [model, optimizer, loader] = accelerator.prepare(
      net, adamw,
      accel::DataLoader(
          windows.slice(0, 0, -held_out),
          {.batch_size = flags.count("--batch_size"), .shuffle = flags.number("--shuffle") != 0}));
  const auto report = [&, &trained = model](std::string_view when) {
    const auto rows = windows.slice(0, -held_out).to(accelerator.device());
    accelerator.print(fmt::format("held-out loss {}: {:.5f}", when, evaluate(trained, rows)));
  };

  report("before");
  for (int64_t step = 0; step < flags.count("--steps");) {
    for (const auto& rows : loader) {
      const auto loss = next_token_loss(model, rows);
      accelerator.backward(loss);
      optimizer.step();
      optimizer.zero_grad();
      const auto mean = accelerator.reduce(loss.detach(), accel::Reduction::Mean).item<double>();
      accelerator.print(fmt::format("step {}: loss={:.5f}", ++step, mean));
      if (step == flags.count("--steps")) break;
    }
  }
  report("after");

  const auto output = accelerator.project_dir() / "model";
  if (lora_rank > 0) {
    accelerator.save_state();
    accelerator.save_adapter(model, accelerator.project_dir() / "adapter");
  } else {
    accelerator.save_model(model, output);
  }
  if (accelerator.is_main_process()) {
    using std::filesystem::copy_options;
    if (lora_rank == 0) {
      std::filesystem::copy(data / "config", output,
                            copy_options::recursive | copy_options::overwrite_existing);
    }
    const auto prompt = text.tokens.slice(0, 0, 8).to(accelerator.device());
    std::cout << continue_text(model, prompt, text, context) << '\n';
  }
  accelerator.wait_for_everyone();  // Rank 0 needs the other ranks' shards while it writes.
}

}  // namespace

int main(int argc, char** argv) try {
  finetune(example::Flags(std::span(argv, argc), {{"--data", "data"},
                                                  {"--steps", "100"},
                                                  {"--batch_size", "2"},
                                                  {"--context", "128"},
                                                  {"--learning_rate", "5e-5"},
                                                  {"--lora_rank", "0"},
                                                  {"--lora_targets", ".*(q_proj|v_proj)"},
                                                  {"--shuffle", "1"}}));
} catch (const std::exception& error) {
  std::cerr << std::string(error.what()) + "\n";
  return 1;
}
