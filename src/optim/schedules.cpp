#include <accel/schedules.hpp>

#include <cmath>
#include <numbers>

#include "base/report.hpp"
#include "optim/initial_rates.hpp"

namespace accel {
namespace {

using detail::fail;

double fraction(int64_t part, int64_t whole) {
  return part >= whole ? 1 : static_cast<double>(part) / static_cast<double>(whole);
}

int64_t checked_warmup(int64_t steps) {
  if (steps < 0) fail("a schedule's warmup_steps is {}, but must be 0 or more", steps);
  return steps;
}

// `curve` falls from 1 to 0 as its argument goes from 0 to 1.
std::function<double(int64_t)> decay(DecayOptions options, std::function<double(double)> curve) {
  if (options.total_steps < std::max<int64_t>(checked_warmup(options.warmup_steps), 1)) {
    fail("a schedule's total_steps is {}, but must be positive and at least its warmup_steps, {}",
         options.total_steps, options.warmup_steps);
  }
  if (!(options.final_factor >= 0)) {
    fail("a schedule's final_factor is {}, but must be 0 or more", options.final_factor);
  }
  return [options, curve = std::move(curve)](int64_t step) {
    if (step < options.warmup_steps) return fraction(step, options.warmup_steps);
    const double progress =
        fraction(step - options.warmup_steps, options.total_steps - options.warmup_steps);
    return std::lerp(options.final_factor, 1.0, curve(progress));
  };
}

std::function<double(double)> polynomial(double power) {
  if (!(power > 0)) fail("PolynomialDecayLR's power is {}, but must be positive", power);
  return [power](double progress) { return std::pow(1 - progress, power); };
}

}  // namespace

LambdaLR::LambdaLR(torch::optim::Optimizer& optimizer, std::function<double(int64_t)> factor)
    : LRScheduler(optimizer), scheduled_(&optimizer), factor_(std::move(factor)) {
  const auto rates = rates_at(0);
  for (size_t group = 0; group < rates.size(); ++group) {
    optimizer.param_groups()[group].options().set_lr(rates[group]);
  }
}

// LibTorch asks for the next rates before it counts the step.
std::vector<double> LambdaLR::get_lrs() { return rates_at(int64_t{step_count_} + 1); }

std::vector<double> LambdaLR::rates_at(int64_t step) {
  const double factor = factor_(step);
  if (!std::isfinite(factor) || factor < 0) {
    fail("LambdaLR's function gave {} for step {}, but must give a finite factor of 0 or more",
         factor, step);
  }
  std::vector<double> rates;
  for (size_t group = 0; group < scheduled_->param_groups().size(); ++group) {
    if (group == initial_rates_.size())
      initial_rates_.push_back(detail::initial_rate(*scheduled_, group));
    rates.push_back(initial_rates_[group] * factor);
    detail::note_scaled_rate(*scheduled_, group, initial_rates_[group], rates.back());
  }
  return rates;
}

WarmupLR::WarmupLR(torch::optim::Optimizer& optimizer, int64_t warmup_steps)
    : LambdaLR(optimizer, [steps = checked_warmup(warmup_steps)](int64_t step) {
        return fraction(step, steps);
      }) {}

LinearDecayLR::LinearDecayLR(torch::optim::Optimizer& optimizer, DecayOptions options)
    : LambdaLR(optimizer, decay(options, polynomial(1))) {}

CosineDecayLR::CosineDecayLR(torch::optim::Optimizer& optimizer, DecayOptions options)
    : LambdaLR(optimizer, decay(options, [](double progress) {
                 return (1 + std::cos(std::numbers::pi * progress)) / 2;
               })) {}

PolynomialDecayLR::PolynomialDecayLR(torch::optim::Optimizer& optimizer, DecayOptions options,
                                     double power)
    : LambdaLR(optimizer, decay(options, polynomial(power))) {}

}  // namespace accel
