#pragma once

#include <accel/exported_model.hpp>

#include "exported/runner.hpp"

namespace accel::detail {

struct TensorGroup;

/// What an `ExportedModel` holds beside its modules.
struct ExportedState {
  Path file;
  ExportedModelOptions options;
  /// Dropped once the runners are made, except for its `classes`.
  ExportedProgram program;

  std::unique_ptr<ProgramRunner> training{};
  std::unique_ptr<ProgramRunner> evaluation{};
  std::optional<std::string> lost_training{};
  std::optional<std::string> doubt_in_evaluation{};
  /// Set while tensor parallelism leaves this rank only slices of the weights.
  std::shared_ptr<const TensorGroup> group{};
};

/// Calls the model, or one of its pipeline stages, in the mode that it is in.
std::vector<at::Tensor> run_exported(const ExportedModelImpl& model,
                                     std::span<const at::Tensor> inputs,
                                     std::vector<std::string> split_points = {}, size_t stage = 0);

}  // namespace accel::detail
