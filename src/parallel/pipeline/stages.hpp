#pragma once

#include <accel/pipeline.hpp>

#include "parallel/module_patterns.hpp"

namespace accel::detail {

struct PipelineStage {
  /// Throws if the stage returns something that cannot be sent to another rank.
  std::function<StageValue(const StageValue&)> run;
  /// The parameters and buffers that it uses.
  std::vector<at::Tensor> tensors{};
};

/// The one module among `paths` that each entry of `pp_split_points` names. Empty if none names
/// any.
std::vector<std::string> find_split_points(std::span<const std::string> paths,
                                           const ModelParallelSettings& settings,
                                           ModulePatterns& patterns);

/// The child with which each stage after the first begins. Empty if the model is no `Sequential`,
/// or has too few modules. Throws if a `Pipeline`'s stages do not fit the settings. `model` is null
/// for TorchScript.
std::vector<std::string> plan_stages(const torch::nn::Module* model,
                                     const ModelParallelSettings& settings,
                                     ModulePatterns& patterns);

/// For a `Sequential` or an `ExportedModel`, which must outlive the stages. Empty without split
/// points.
std::vector<PipelineStage> cut_into_stages(const torch::nn::Module* model,
                                           const std::vector<std::string>& split_points);

std::vector<at::Tensor> tensors_in(const StageValue& value);

}  // namespace accel::detail
