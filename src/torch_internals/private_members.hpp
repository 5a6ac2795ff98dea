// State that LibTorch's classes hide, but that a checkpoint needs.
#pragma once

#include <torch/csrc/jit/api/module.h>
#include <torch/optim/schedulers/lr_scheduler.h>
#include <torch/optim/schedulers/reduce_on_plateau_scheduler.h>
#include <torch/serialize/archive.h>

namespace accel::detail {

unsigned& step_count(torch::optim::LRScheduler& scheduler);
/// The learning rates of the scheduler's optimizer.
std::vector<double> current_rates(const torch::optim::LRScheduler& scheduler);

struct PlateauState {
  float* best;
  int* num_bad_epochs;
  int* cooldown_counter;
  int* last_epoch;
};
PlateauState state_of(torch::optim::ReduceLROnPlateauScheduler& scheduler);

/// An archive keeps its entries as a module's attributes.
torch::jit::Module& entries_of(torch::serialize::OutputArchive& archive);
torch::jit::Module& entries_of(torch::serialize::InputArchive& archive);

}  // namespace accel::detail
