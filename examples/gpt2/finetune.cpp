// Fine-tunes the published GPT-2 on a text. docs/gpt2.md walks through it.
//
//     python prepare.py book.txt data
//     accel launch --num_processes 2 --project_dir run finetune_gpt2 --data data
#include <accel/accelerator.hpp>

#include <iostream>

#include "../flags.hpp"
#include "files.hpp"

namespace {

using Model = accel::PreparedModel<gpt2::Model>;
using Loader = accel::DataLoader<torch::Tensor>;

torch::Tensor row_losses(const Model& model, const torch::Tensor& rows) {
  const auto tokens = rows.to(torch::kLong);
  const auto logits = model(tokens.slice(1, 0, -1));
  return torch::nn::functional::cross_entropy(
             logits.flatten(0, 1), tokens.slice(1, 1).flatten(),
             torch::nn::functional::CrossEntropyFuncOptions().reduction(torch::kNone))
      .view({rows.size(0), -1})
      .mean(1);
}

double evaluate(accel::Accelerator& accelerator, const Model& model, const Loader& loader) {
  const torch::NoGradGuard no_grad;
  model->eval();
  std::vector<torch::Tensor> losses;
  for (const auto& rows : loader)
    losses.push_back(accelerator.gather_for_metrics(row_losses(model, rows)));
  model->train();
  return torch::cat(losses).mean().item<double>();
}

void finetune(const example::Flags& flags) {
  accel::Accelerator accelerator;
  accel::set_seed(0);
  const accel::Logger logger("gpt2");
  const std::filesystem::path data = flags.text("--data");
  const int64_t steps = flags.count("--steps");
  const int64_t batch_size = flags.count("--batch_size");
  const int64_t context = flags.count("--context");
  const int64_t eval_every = flags.count("--eval_every");
  const int64_t save_every = flags.count("--save_every");
  const auto output = accelerator.project_dir() / "model";
  if (weakly_canonical(output) == weakly_canonical(data / "model")) {
    throw std::invalid_argument(
        "the result would replace the published weights. Choose another --project_dir.");
  }
  const auto config = gpt2::read_config(data / "model/config.json", flags.number("--dropout"));
  const auto rows = gpt2::read_rows(data / "tokens.bin", context, config);
  const int64_t held_out = std::clamp<int64_t>(rows.size(0) / 20, 1, 64);

  // No rank holds more of the model than its strategy needs, not even now.
  const auto net = [&] {
    const auto empty = accel::init_empty_weights();
    return gpt2::Model(config);
  }();
  torch::optim::AdamW adamw(net->parameters(), flags.number("--learning_rate"));
  accel::LinearDecayLR decay(adamw, {.total_steps = steps, .warmup_steps = steps / 20});
  auto [model, optimizer, scheduler, training, validation] = accelerator.prepare(
      net, adamw, decay,
      Loader(rows.slice(0, 0, -held_out),
             {.batch_size = batch_size, .shuffle = flags.number("--shuffle") != 0}),
      Loader(rows.slice(0, -held_out), {.batch_size = batch_size}));
  int64_t step = 0;
  accelerator.register_for_checkpointing(step);
  if (accelerator.resume()) {
    logger.info("resumed after step", step);
  } else {
    accel::load_checkpoint_in_model(model, data / "model", {.rename = gpt2::own_name});
  }
  accelerator.init_trackers("gpt2", {{"learning_rate", flags.number("--learning_rate")},
                                     {"batch_size", batch_size},
                                     {"context", context},
                                     {"ranks", accelerator.num_processes()}});

  std::optional<accel::ProgressBar> bar(accel::ProgressBarOptions{.total = steps, .initial = step});
  std::vector<torch::Tensor> losses;
  while (step < steps) {
    for (const auto& batch : training) {
      const auto scope = accelerator.accumulate();
      const auto loss = row_losses(model, batch).mean();
      accelerator.backward(loss, static_cast<double>(batch.size(0)));
      losses.push_back(loss.detach());
      if (!accelerator.sync_gradients()) continue;
      const auto norm = accelerator.clip_grad_norm_(model->parameters(), 1.0);
      const double rate = optimizer.param_groups()[0].options().get_lr();
      optimizer.step();
      scheduler.step();
      optimizer.zero_grad();

      ++step;
      const auto own = torch::stack(std::exchange(losses, {})).mean();
      const auto mean = accelerator.reduce(own, accel::Reduction::Mean).item<double>();
      accelerator.log({{"train/loss", mean}, {"train/grad_norm", norm}, {"train/lr", rate}});
      bar->set_postfix(fmt::format("loss {:.3f}", mean));
      bar->update();
      if (step % eval_every == 0 || step == steps) {
        const double eval_loss = evaluate(accelerator, model, validation);
        accelerator.log({{"eval/loss", eval_loss}, {"eval/perplexity", std::exp(eval_loss)}});
        logger.info(fmt::format("step {}: perplexity {:.2f}", step, std::exp(eval_loss)));
      }
      const bool stops = accelerator.should_stop();
      if (stops || step % save_every == 0) accelerator.save_state();
      if (stops) return logger.info("stopped after step", step, "and will resume there");
      if (step == steps) break;
    }
  }
  bar.reset();
  accelerator.print(accelerator.step_summary());

  accelerator.save_model(model, output);
  if (accelerator.is_main_process()) gpt2::copy_all_but_weights(data / "model", output);
  logger.info("wrote", output.string());
  accelerator.end_training();
}

}  // namespace

int main(int argc, char** argv) try {
  finetune(example::Flags(std::span(argv, argc), {{"--data", "data"},
                                                  {"--steps", "200"},
                                                  {"--batch_size", "2"},
                                                  {"--context", "128"},
                                                  {"--learning_rate", "5e-5"},
                                                  {"--dropout", "0.1"},
                                                  {"--shuffle", "1"},
                                                  {"--eval_every", "25"},
                                                  {"--save_every", "100"}}));
} catch (const std::exception& error) {
  std::cerr << std::string(error.what()) + "\n";
  return 1;
}
