// The engine's side of the layers in <accel/tensor_parallel.hpp>.
#pragma once

#include <accel/tensor_parallel.hpp>

#include <unordered_map>

#include "config/settings.hpp"
#include "parallel/tensor/exchanges.hpp"

namespace accel::detail {

struct Cut {
  int64_t dim = 0;
  std::vector<int64_t> parts{};

  bool operator==(const Cut&) const = default;
};

struct TensorPlan {
  /// By the weight's identity.
  std::unordered_map<void*, Cut> cuts{};
  /// Where each layer keeps its group.
  std::vector<std::shared_ptr<const TensorGroup>*> groups{};
  std::optional<int64_t> sequence_dim{};
};

/// Changes nothing. Throws unless the model, which is null for TorchScript, can be divided.
TensorPlan plan_tensor_cuts(const torch::nn::Module* model, const ModelParallelSettings& settings);

/// `group` may be null if the logits are whole. If it `gathers`, they are made whole first.
at::Tensor divided_cross_entropy(const std::shared_ptr<const TensorGroup>& group, bool gathers,
                                 const at::Tensor& logits, const at::Tensor& target,
                                 int64_t vocab_size,
                                 const torch::nn::functional::CrossEntropyFuncOptions& options);

}  // namespace accel::detail
