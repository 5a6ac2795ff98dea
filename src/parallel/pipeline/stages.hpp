#pragma once

#include <accel/pipeline.hpp>

#include "config/settings.hpp"

namespace accel::detail {

/// Consecutive modules of a `Sequential`.
using PipelineStage = std::vector<torch::nn::AnyModule>;

/// The index of each stage's first module. Empty if the model is no `Sequential`, or has too few
/// modules. Throws if a `Pipeline`'s stages do not fit the settings. `model` is null for
/// TorchScript.
std::vector<int64_t> plan_stages(const torch::nn::Module* model,
                                 const ModelParallelSettings& settings);

std::vector<PipelineStage> cut_into_stages(const torch::nn::Module* model,
                                           std::vector<int64_t> begins);

/// Throws if the stage returns something that cannot be sent to another rank.
StageValue run_stage(PipelineStage& stage, const StageValue& input);

std::vector<at::Tensor> tensors_in(const StageValue& value);

}  // namespace accel::detail
