#include "training/window.hpp"

#include <cmath>

#include "base/report.hpp"

namespace accel::detail {

void Window::begin_micro_batch(bool force_close) {
  if (closed_) {
    closed_ = false;
    micro_batches_ = 0;
    earlier_calls_ = 0;
    earlier_weight_ = 0;
    weighted_.reset();
  } else if (calls_ > 0) {
    earlier_calls_ = calls_;
    earlier_weight_ += weight_;
  }
  ++micro_batches_;
  calls_ = 0;
  weight_ = 0;
  closes_ = ++position_ >= length_ || force_close;
  if (closes_) position_ = 0;
}

Window::Factors Window::add_loss(std::optional<double> weight, const Ranks& ranks) {
  const double value = weight.value_or(1);
  if (!std::isfinite(value) || value < 0) {
    fail("backward() was given the weight {}, but needs a finite count of 0 or more", value);
  }
  if (accumulates() && weighted_ && *weighted_ != weight.has_value()) {
    fail(
        "backward() was called both with and without a weight in one accumulation window. Give "
        "every micro-batch a weight, or none.");
  }
  if (accumulates() && calls_ > 0 && value != weight_) {
    fail(
        "backward() was given the weights {} and {} in one micro-batch, whose gradients share one "
        "scale while they accumulate. Add the losses up and call backward() once.",
        weight_, value);
  }
  weighted_ = weight.has_value();
  weight_ = value;
  ++calls_;

  if (closes_) {
    const double total = earlier_weight_ + value;
    return close_with(weight || accumulates() ? ranks.mean(total) : total, value);
  }
  // The scale assumes that all micro-batches weigh as much as this one. It shrinks when a much
  // heavier one comes, so that no loss is multiplied by more than 2 and fp16 cannot overflow.
  const double scale = scale_.value_or(0);
  const double heaviest = weight && ranks.max ? ranks.max(value) : value;
  const bool fits = heaviest == 0 || (scale > 0 && heaviest * scale <= 2);
  return rescale(fits ? scale : 1 / (heaviest * static_cast<double>(length_)), value);
}

Window::Factors Window::close(const Ranks& ranks) {
  return close_with(accumulates() ? ranks.mean(earlier_weight_) : 0, 0);
}

Window::Factors Window::rescale(double scale, double weight) {
  const double earlier = scale_.value_or(0);
  scale_ = scale;
  return {.accumulated = earlier > 0 ? scale / earlier : 1, .loss = weight * scale};
}

Window::Factors Window::close_with(double total, double weight) {
  const Factors factors = rescale(total > 0 ? 1 / total : 0, weight);
  scale_.reset();
  closed_ = true;
  return factors;
}

}  // namespace accel::detail
