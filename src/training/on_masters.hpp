#pragma once

#include <torch/optim/optimizer.h>

#include <vector>

#include "parallel/data_parallel.hpp"

namespace accel::detail {

/// While alive, the optimizer holds each weight's master in its place, with the weight's gradient
/// and state. At all other times it holds the program's own tensors, so that its groups can be
/// read, extended and saved as usual.
class OnMasters {
 public:
  OnMasters(torch::optim::Optimizer& optimizer, DataParallel& engine);
  OnMasters(const OnMasters&) = delete;
  OnMasters& operator=(const OnMasters&) = delete;
  ~OnMasters();

 private:
  struct Swap {
    at::Tensor* place;
    at::Tensor weight;
  };

  torch::optim::Optimizer& optimizer_;
  std::vector<Swap> swaps_;
};

}  // namespace accel::detail
