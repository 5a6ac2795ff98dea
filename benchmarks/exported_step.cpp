// Times an AdamW step of a model that peers/exported_step.py has exported into the current folder.
// With the argument `lora` it trains an adapter.
#include <accel/accelerator.hpp>

#include <fmt/format.h>

#include <fstream>

#include "timing.hpp"

int main(int argc, char** /*argv*/) try {
  accel::Accelerator accelerator;
  std::ifstream file("batch.pt", std::ios::binary);
  const auto batch = torch::pickle_load({std::istreambuf_iterator<char>(file), {}}).toTuple();
  const at::Tensor inputs = batch->elements()[0].toTensor().to(accelerator.device());
  const at::Tensor targets = batch->elements()[1].toTensor().to(accelerator.device());

  const accel::ExportedModel net("model.pt2");
  if (argc > 1) accel::add_lora(net, {.target_modules = {"q_proj", "v_proj"}});
  torch::optim::AdamW adamw(net->parameters(), 1e-4);
  const double before = allocated_mebibytes();
  const auto prepared = accelerator.prepare(net, adamw);
  accelerator.print(fmt::format("mib={}", allocated_mebibytes() - before));
  std::optional<double> first;
  const double usual = median_milliseconds(inputs.is_cuda() ? 30 : 5, [&] {
    const auto start = std::chrono::steady_clock::now();
    const auto& [model, optimizer] = prepared;
    accelerator.backward(
        torch::nn::functional::cross_entropy(model(inputs).flatten(0, -2), targets));
    optimizer.step();
    optimizer.zero_grad();
    if (inputs.is_cuda()) torch::cuda::synchronize();
    if (!first)
      first = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  });
  accelerator.print(fmt::format("ms={} first_seconds={}", usual, first.value_or(0)));
} catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  return 1;
}
