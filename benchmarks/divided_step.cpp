// Times one AdamW step of a transformer on the launcher's mesh. The argument chooses the model:
//   untied  accel's parallel layers, as peers/divided_step.py has PyTorch's
//   layers  the same, with the output layer tied to the embedding
//   plain   that model from LibTorch's layers, which accel has to trace
//   tiny    the plain one with hardly any arithmetic, which leaves the cost of the trace
#include <accel/accelerator.hpp>

#include <fmt/format.h>

#include "parallel_gpt_model.hpp"
#include "timing.hpp"

namespace {

// PyTorch's pipelines cannot tie weights.
torch::nn::Sequential make_untied(const example::GptSize& size) {
  torch::nn::Sequential net(std::make_shared<example::Embed>(size));
  for (int64_t layer = 0; layer < size.layers; ++layer)
    net->push_back(std::make_shared<example::ParallelBlock>(size));
  net->push_back(torch::nn::LayerNorm(std::vector{size.width}));
  net->push_back(accel::ColumnParallelLinear(size.width, size.vocabulary));
  return net;
}

template <typename Net>
void time_steps(accel::Accelerator& accelerator, const Net& net, const example::GptSize& size) {
  torch::optim::AdamW adamw(example::distinct_parameters(*net), 1e-3);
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
}

}  // namespace

int main(int argc, char** argv) try {
  const std::string_view kind = argc > 1 ? argv[1] : "untied";
  const int64_t scale = kind == "tiny" ? 1 : 32;
  const example::GptSize size{.context = 4 * scale, .width = 8 * scale, .heads = 4, .layers = 4};
  torch::set_num_threads(1);
  accel::Accelerator accelerator;
  accel::set_seed(0);
  if (kind == "plain" || kind == "tiny") {
    time_steps(accelerator, example::Gpt(size), size);
  } else {
    time_steps(accelerator, kind == "layers" ? make_parallel_gpt(size) : make_untied(size), size);
  }
} catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  return 1;
}
