#pragma once

#include <accel/pipeline.hpp>

#include "config/settings.hpp"

namespace accel::detail {

/// Consecutive modules of a `Sequential`.
using PipelineStage = std::vector<torch::nn::AnyModule>;

/// Throws unless the model, which is null for TorchScript, can be cut as the settings say.
std::vector<PipelineStage> cut_into_stages(const torch::nn::Module* model,
                                           const ModelParallelSettings& settings);

/// Throws if the result cannot travel to another rank.
StageValue run_stage(PipelineStage& stage, const StageValue& input);

std::vector<at::Tensor> tensors_in(const StageValue& value);

}  // namespace accel::detail
