// Times one AdamW step of a transformer on the launcher's mesh. peers/divided_step.py does the same
// with PyTorch's tensor parallelism and pipelines.
#include <accel/accelerator.hpp>

#include <fmt/format.h>

#include "parallel_gpt_model.hpp"
#include "timing.hpp"

int main() try {
  constexpr example::GptSize size{.context = 128, .width = 256, .heads = 4, .layers = 4};
  torch::set_num_threads(1);
  accel::Accelerator accelerator;
  accel::set_seed(0);
  // PyTorch's pipelines cannot tie weights, so the output layer is one of its own.
  torch::nn::Sequential net(std::make_shared<example::Embed>(size));
  for (int64_t layer = 0; layer < size.layers; ++layer)
    net->push_back(std::make_shared<example::ParallelBlock>(size));
  net->push_back(torch::nn::LayerNorm(std::vector{size.width}));
  net->push_back(accel::ColumnParallelLinear(size.width, size.vocabulary));
  torch::optim::AdamW adamw(net->parameters(), 1e-3);
  const auto model = accelerator.prepare(net);
  const auto optimizer = accelerator.prepare(adamw);
  const int64_t rows = accelerator.state().mesh.size(accel::Axis::Pipeline) > 1 ? 8 : 2;
  const auto tokens =
      torch::randint(size.vocabulary, {rows, size.context}, torch::kLong).to(accelerator.device());
  const torch::data::Example<> batch(tokens, tokens.roll(-1, 1));

  fmt::print("ms={}\n", median_milliseconds(20, [&] {
               accelerator.pipeline_step(model, batch, [&](const auto& logits, const auto& target) {
                 return accel::vocab_parallel_cross_entropy(logits, target, size.vocabulary);
               });
               optimizer.step();
               optimizer.zero_grad();
             }));
} catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  return 1;
}
