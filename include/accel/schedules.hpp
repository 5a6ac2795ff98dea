// Learning-rate schedules that LibTorch lacks. A step is one optimizer update, and the constructor
// sets the rate for the first. As in PyTorch, each schedule scales a group's initial rate, even if
// an earlier one of these schedules has changed the current rate.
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

/// Raises the rate linearly from 0 over `warmup_steps`, and then keeps it constant.
class WarmupLR : public LambdaLR {
 public:
  WarmupLR(torch::optim::Optimizer& optimizer, int64_t warmup_steps);
};

struct DecayOptions {
  /// The update at which the decay ends, warm-up included. Must be set.
  int64_t total_steps = 0;
  /// The rate first rises linearly from 0 over this many updates.
  int64_t warmup_steps = 0;
  /// The fraction of the initial rate that is used from `total_steps` on.
  double final_factor = 0;
};

class LinearDecayLR : public LambdaLR {
 public:
  LinearDecayLR(torch::optim::Optimizer& optimizer, DecayOptions options);
};

/// Decays the rate along half a cosine wave.
class CosineDecayLR : public LambdaLR {
 public:
  CosineDecayLR(torch::optim::Optimizer& optimizer, DecayOptions options);
};

/// Decays the rate as (1 - t) ^ `power`, where t goes from 0 after the warm-up to 1 at
/// `total_steps`.
class PolynomialDecayLR : public LambdaLR {
 public:
  PolynomialDecayLR(torch::optim::Optimizer& optimizer, DecayOptions options, double power);
};

}  // namespace accel
