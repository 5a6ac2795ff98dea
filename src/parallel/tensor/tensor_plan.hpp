#pragma once

#include <accel/tensor_parallel.hpp>

#include <unordered_map>

#include "config/settings.hpp"
#include "weights/layout.hpp"

namespace accel::detail {

/// How tensor parallelism splits one model. It is empty for a model without parallel layers.
struct TensorPlan {
  /// By the weight's identity.
  std::unordered_map<void*, Cut> cuts{};
  /// Set under sequence parallelism.
  std::optional<int64_t> sequence_dim{};
};

/// Changes nothing. Throws if a parallel layer cannot be split. `model` is null for TorchScript.
TensorPlan plan_tensor_cuts(const torch::nn::Module* model, const ModelParallelSettings& settings);

/// Where each of the model's parallel layers and exported models keeps its group. One without one
/// runs unsplit.
std::vector<std::shared_ptr<const TensorGroup>*> find_layer_groups(const torch::nn::Module& model);

}  // namespace accel::detail
