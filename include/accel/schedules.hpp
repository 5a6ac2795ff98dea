// Learning-rate schedules that LibTorch lacks. They count updates, and set the rate of the first
// one at once. As in PyTorch, each scales a group's own rate, whatever an earlier one made of it.
#pragma once

#include <torch/optim/optimizer.h>
#include <torch/optim/schedulers/lr_scheduler.h>

#include <functional>
#include <vector>

namespace accel {

class LambdaLR;
namespace detail {
struct ScheduleAccess;
}

/// The update numbered `step`, from 0, uses the initial rate times `factor(step)`.
class LambdaLR : public torch::optim::LRScheduler {
 public:
  LambdaLR(torch::optim::Optimizer& optimizer, std::function<double(int64_t step)> factor);

 protected:
  std::vector<double> get_lrs() override;

 private:
  friend detail::ScheduleAccess;
  std::vector<double> rates_at(int64_t step);

  torch::optim::Optimizer* scheduled_;
  std::function<double(int64_t)> factor_;
  std::vector<double> initial_rates_;
};

/// Rises in a line from 0 over `warmup_steps`, then stays.
class WarmupLR : public LambdaLR {
 public:
  WarmupLR(torch::optim::Optimizer& optimizer, int64_t warmup_steps);
};

struct DecayOptions {
  /// The update at which the decay ends, warm-up included. Must be set.
  int64_t total_steps = 0;
  /// The rate first rises in a line from 0 over this many updates.
  int64_t warmup_steps = 0;
  /// The share of the initial rate that is left from `total_steps` on.
  double final_factor = 0;
};

class LinearDecayLR : public LambdaLR {
 public:
  LinearDecayLR(torch::optim::Optimizer& optimizer, DecayOptions options);
};

/// Half a cosine wave.
class CosineDecayLR : public LambdaLR {
 public:
  CosineDecayLR(torch::optim::Optimizer& optimizer, DecayOptions options);
};

/// Follows the share of the decay that is left, raised to `power`.
class PolynomialDecayLR : public LambdaLR {
 public:
  PolynomialDecayLR(torch::optim::Optimizer& optimizer, DecayOptions options, double power);
};

}  // namespace accel
