#pragma once

#include <torch/optim/optimizer.h>

#include <vector>

#include "parallel/data/data_parallel.hpp"

namespace accel::detail {

/// While alive, the optimizer holds each sharded weight's shard in its place, with the weight's
/// state. At all other times it holds the program's own tensors, so that its groups
/// can be read and extended as usual.
class OnMasters {
 public:
  /// Cuts down state that is still whole. Throws if the optimizer cannot work on shards.
  OnMasters(torch::optim::Optimizer& optimizer, DataParallel& engine);
  OnMasters(const OnMasters&) = delete;
  OnMasters& operator=(const OnMasters&) = delete;
  ~OnMasters();

  [[nodiscard]] bool has_shards() const { return has_shards_; }
  /// Whether other ranks hold the rest of its state: it has shards, or the model is divided.
  [[nodiscard]] bool is_partial() const { return has_shards_ || is_divided_; }

 private:
  struct Swap {
    at::Tensor* place;
    Parameter* parameter;
    at::Tensor replacement;
  };

  torch::optim::Optimizer& optimizer_;
  std::vector<Swap> swaps_;
  bool has_shards_ = false;
  bool is_divided_ = false;
};

/// For state that was made before `prepare` moved, converted or sharded the weights. Throws as
/// `OnMasters`.
void move_state_to_weights(torch::optim::Optimizer& optimizer, DataParallel& engine);

}  // namespace accel::detail
