#pragma once

#include <torch/optim/optimizer.h>

#include "optim/own_optimizers.hpp"
#include "weights/weight_store.hpp"

namespace accel::detail {

/// Whether the optimizer can update each rank's elements on their own. It must be element-wise, and
/// hold no full-size state that accel cannot cut down. The answer is the same on all ranks.
bool can_step_on_shards(torch::optim::Optimizer& optimizer, const WeightStore& store);

/// While alive, the optimizer holds each sharded weight's shard in its place, with the weight's
/// state. At all other times it holds the program's own tensors, so that its groups can be read and
/// extended as usual.
class OnShards {
 public:
  /// Cuts state that is still whole down to this rank's elements. It does nothing unless it
  /// `applies`.
  OnShards(torch::optim::Optimizer& optimizer, const WeightStore& store, bool applies);
  OnShards(const OnShards&) = delete;
  OnShards& operator=(const OnShards&) = delete;
  ~OnShards();

  [[nodiscard]] bool has_shards() const { return !swaps_.empty(); }
  /// Whether other ranks may hold other parts of the optimizer's state.
  [[nodiscard]] bool is_partial() const { return has_shards() || is_model_parallel_; }

 private:
  struct Swap {
    at::Tensor* place;
    at::Tensor usual;
    at::Tensor shard;
  };
  torch::optim::Optimizer& optimizer_;
  std::vector<Swap> swaps_;
  bool is_model_parallel_;
};

/// Gives state that was made before `prepare` its weight's device, and float32 if that is a master
/// now.
void move_state_to_weights(torch::optim::Optimizer& optimizer);

/// Gathers within this pipeline stage, for an optimizer inside an `OnShards` scope.
class PartsOfWeights final : public WeightParts {
 public:
  explicit PartsOfWeights(WeightStore& store);

 protected:
  [[nodiscard]] at::Tensor gather(const at::Tensor& weight, const at::Tensor& own) const override;
  [[nodiscard]] at::Tensor take(const at::Tensor& weight, const at::Tensor& whole) const override;

 private:
  const Job& job_;
  /// Of the weights that are cut or sharded, by the identity of what the optimizer holds.
  std::unordered_map<void*, const Layout*> layouts_;
};

}  // namespace accel::detail
