// What a trainer's YAML text asks for.
#pragma once

#include <accel/exported_model.hpp>

#include <torch/optim/optimizer.h>
#include <torch/optim/schedulers/lr_scheduler.h>

#include <functional>
#include <memory>

namespace accel::detail {

struct ConfiguredLoss {
  /// A mean. Throws if the target does not fit the output.
  std::function<at::Tensor(const at::Tensor& output, const at::Tensor& target)> compute{};
  /// The number of items that the mean is over.
  std::function<double(const at::Tensor& target)> count{};
};

/// A function is empty if the text leaves its key out.
struct TrainerConfig {
  ConfiguredLoss loss{};
  std::function<std::unique_ptr<torch::optim::Optimizer>(const std::vector<at::Tensor>&)>
      make_optimizer{};
  std::function<std::unique_ptr<torch::optim::LRScheduler>(torch::optim::Optimizer&)>
      make_schedule{};
  ExportedModelOptions exported{};
};

/// Throws `Error` that names the line.
TrainerConfig read_trainer_config(std::string_view text);

}  // namespace accel::detail
