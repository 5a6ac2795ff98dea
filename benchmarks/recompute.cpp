// Measures what recomputing each block of a 12-block transformer saves and costs, in one process.
#include <accel/accelerator.hpp>

#include <fmt/format.h>

#include "gpt_model.hpp"
#include "timing.hpp"

namespace {

void measure(bool recomputes) {
  accel::Accelerator accelerator({.activation_checkpointing = recomputes});
  const example::Gpt gpt(example::GptSize{.context = 128, .width = 256, .heads = 4, .layers = 12});
  torch::optim::AdamW adamw(gpt->parameters(), 1e-3);
  const auto optimizer = accelerator.prepare(adamw);
  const auto tokens = torch::randint(256, {4, 128}, torch::kLong);
  double held = 0;
  const double time = median_milliseconds(7, [&] {
    const double before = allocated_mebibytes();
    auto x = torch::embedding(gpt->embedding, tokens) + gpt->position;
    for (const auto& layer : gpt->layers->children()) {
      x = accel::checkpoint(layer->as<example::Layer>(), x);
    }
    const auto loss = example::token_loss(torch::linear(gpt.ptr()->final_norm(x), gpt->embedding),
                                          tokens.roll(-1, 1));
    held = allocated_mebibytes() - before;
    accelerator.backward(loss);
    optimizer.step();
    optimizer.zero_grad();
  });
  fmt::print("{0}_ms={1} {0}_mib={2}\n", recomputes ? "recomputed" : "plain", time, held);
}

}  // namespace

int main() try {
  torch::set_num_threads(1);
  measure(/*recomputes=*/false);
  measure(/*recomputes=*/true);
} catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  return 1;
}
