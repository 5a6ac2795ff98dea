// Times one AdamW step. peers/step.py does the same with Accelerate.
//
//     step mlp|gpt|big|billion accel|floor [TRACE_FOLDER]
//
// The floor is plain LibTorch with the fused AdamW kernel and no communication. On a GPU it also
// prints the peak memory. With a folder, it profiles one more step.
#include <accel/accelerator.hpp>

#include <ATen/DeviceAccelerator.h>
#include <fmt/format.h>

#include "timing.hpp"
#include "workload.hpp"

namespace {

double time_accel(const Workload& work, const char* trace_folder) {
  accel::Accelerator accelerator;
  torch::optim::AdamW adamw(work.model->parameters(), 1e-3);
  const auto model = accelerator.prepare(work.model);
  const auto optimizer = accelerator.prepare(adamw);
  const auto inputs = work.inputs.to(accelerator.device());
  const auto targets = work.targets.to(accelerator.device());
  const c10::Device device = accelerator.device();
  const auto step = [&] {
    accelerator.backward(example::token_loss(model(inputs), targets));
    optimizer.step();
    optimizer.zero_grad();
    if (device.is_cuda()) torch::cuda::synchronize();
  };
  const double time = median_milliseconds(work.repeats, step);
  if (device.is_cuda()) {
    const auto peak = at::accelerator::getDeviceStats(device.index()).allocated_bytes[0].peak;
    fmt::print("gpu_mib={}\n", peak >> 20);
  }
  if (trace_folder != nullptr) {
    const auto profile = accelerator.profile({.output_trace_dir = trace_folder});
    step();
  }
  return time;
}

double time_floor(Workload work) {
  const auto weights = work.model->parameters();
  const auto for_each_weight = [&](const auto& make) {
    std::vector<torch::Tensor> tensors(weights.size());
    std::ranges::transform(weights, tensors.begin(), make);
    return tensors;
  };
  const auto zeros = [](const torch::Tensor& weight) { return torch::zeros_like(weight); };
  const auto first_moments = for_each_weight(zeros);
  const auto second_moments = for_each_weight(zeros);
  const auto count = torch::zeros({});
  return median_milliseconds(work.repeats, [&] {
    example::token_loss(work.model->forward(work.inputs), work.targets).backward();
    const torch::NoGradGuard no_grad;
    at::_fused_adamw_(weights, for_each_weight([](const auto& weight) { return weight.grad(); }),
                      first_moments, second_moments, {}, std::vector(weights.size(), count.add_(1)),
                      1e-3, 0.9, 0.999, 1e-2, 1e-8, false, false);
    work.model->zero_grad();
  });
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 3) throw std::invalid_argument("usage: step WORKLOAD accel|floor [TRACE_FOLDER]");
  // Under offloading, the CPU updates the billion weights.
  if (argv[1] != std::string_view("billion")) torch::set_num_threads(1);
  torch::manual_seed(0);
  const Workload work = make_workload(argv[1]);
  fmt::print("ms={}\n",
             std::string_view(argv[2]) == "floor" ? time_floor(work) : time_accel(work, argv[3]));
} catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  return 1;
}
