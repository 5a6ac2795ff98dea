// Times an AdamW step through <accel/accel.h>, and the same step in C++, by turns. The model is one
// that peers/exported_step.py has exported into the current folder.
#include <accel/accel.h>

#include <accel/accelerator.hpp>

#include <fmt/format.h>

#include <fstream>

#include "timing.hpp"

namespace {

void check(accel_status status) {
  if (status != ACCEL_OK) throw std::runtime_error(accel_last_error());
}

accel_array array_of(const at::Tensor& tensor) {
  return {tensor.data_ptr(), tensor.is_floating_point() ? ACCEL_FLOAT32 : ACCEL_INT64,
          static_cast<int>(tensor.dim()), tensor.sizes().data(), tensor.strides().data()};
}

}  // namespace

int main() try {
  std::ifstream file("batch.pt", std::ios::binary);
  const auto batch = torch::pickle_load({std::istreambuf_iterator<char>(file), {}}).toTuple();
  const at::Tensor inputs = batch->elements()[0].toTensor();
  const at::Tensor targets = batch->elements()[1].toTensor();
  const accel_array input = array_of(inputs);
  const accel_array target = array_of(targets);
  accel_trainer* trainer = nullptr;
  check(accel_trainer_create("model.pt2", "loss: cross_entropy\noptimizer: adamw", &trainer));
  {
    accel::Accelerator& accelerator = accel::Accelerator::instance();
    const accel::ExportedModel net("model.pt2");
    torch::optim::AdamW adamw(net->parameters());
    const auto prepared = accelerator.prepare(net, adamw);
    const auto from_c = [&] { check(accel_trainer_train(trainer, &input, 1, &target, nullptr)); };
    const auto from_cpp = [&] {
      const auto& [model, optimizer] = prepared;
      const auto micro_batch = accelerator.accumulate();
      accelerator.backward(torch::nn::functional::cross_entropy(model(inputs), targets));
      optimizer.step();
      optimizer.zero_grad();
    };
    double c = 0;
    double cpp = 0;
    constexpr int turns = 4;
    for (int turn = 0; turn < turns; ++turn) {
      c += median_milliseconds(5, from_c) / turns;
      cpp += median_milliseconds(5, from_cpp) / turns;
    }
    accelerator.print(fmt::format("c={} cpp={}", c, cpp));
  }
  check(accel_trainer_destroy(trainer));
} catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  return 1;
}
