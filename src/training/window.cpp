#include "training/window.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/report.hpp"

namespace accel::detail {

void Window::begin_micro_batch(bool force_close) {
  if (std::exchange(closed_, false)) {
    micro_batches_ = 0;
    drop_all();
  }
  if (weight_) earlier_weight_ += weight_->value;
  if (std::exchange(weight_is_seen_, false)) seen_weight_ = earlier_weight_;
  weight_.reset();
  ++micro_batches_;
  closes_ = ++position_ >= length_ || force_close;
  if (closes_) position_ = 0;
}

void Window::mark_seen() {
  seen_weight_ = earlier_weight_;
  weight_is_seen_ = true;
}

void Window::drop_unseen() {
  earlier_weight_ = seen_weight_;
  if (!weight_is_seen_) weight_.reset();
  if (!weight_ && earlier_weight_ == 0) kind_.reset();
}

void Window::drop_all() {
  seen_weight_ = 0;
  weight_is_seen_ = false;
  drop_unseen();
}

// The gradients of a window share one scale, so its first loss decides what weights mean.
LossWeight Window::fit_to_window(LossWeight weight) const {
  using enum LossWeight::Kind;
  if (!kind_) return weight;
  if ((*kind_ == Given) != (weight.kind == Given)) {
    fail(
        "backward() was called both with and without a weight in one accumulation window. Give "
        "every micro-batch a weight, or none.");
  }
  if (weight_) {
    const bool must_match = weight.kind == Given || weight.is_partial || weight_->is_partial;
    if (!must_match || weight.value == weight_->value) return *weight_;
    fail(
        "backward() was given losses that are means over {} and over {} items in one micro-batch, "
        "whose gradients share one scale while they accumulate. Add the losses up and call "
        "backward(loss, weight) once.",
        weight_->value, weight.value);
  }
  if (weight.kind == *kind_) return weight;
  const double usual_rows = usual_.rows.value_or(0);
  const double share = weight.rows && usual_rows > 0 ? *weight.rows / usual_rows : 1;
  return {
      .kind = *kind_, .value = weight.value == 0 ? 0 : usual_.value * share, .rows = weight.rows};
}

Window::Factors Window::add_loss(LossWeight weight, const Ranks& ranks) {
  if (!std::isfinite(weight.value) || weight.value < 0) {
    fail("backward() was given the weight {}, but needs a finite count of 0 or more", weight.value);
  }
  if (ranks.are_uneven && weight.value == 0) weight.kind = kind_.value_or(weight.kind);
  if (accumulates()) weight = fit_to_window(weight);
  kind_ = weight.kind;
  weight_ = weight;
  const double value = weight.value;
  if (value > 0) usual_ = weight;
  const bool ranks_differ = !weight.is_uniform || ranks.are_uneven;

  if (closes_) {
    const bool is_known = weight.mean && !accumulates() && !ranks.are_uneven;
    const LossWeight total{.kind = weight.kind, .value = earlier_weight_ + value};
    return close_with(is_known ? *weight.mean : ranks.mean(total), value);
  }
  // The scale assumes that all micro-batches weigh as much as this one. It shrinks when a much
  // heavier one comes, so that no loss is multiplied by more than 2 and fp16 cannot overflow.
  const double scale = scale_.value_or(0);
  const double heaviest = ranks_differ && ranks.max ? ranks.max(value) : value;
  const bool fits = heaviest == 0 || (scale > 0 && heaviest * scale <= 2);
  return rescale(fits ? scale : 1 / (heaviest * static_cast<double>(length_)), value);
}

Window::Factors Window::close(const Ranks& ranks) {
  const LossWeight total{.kind = kind_.value_or(LossWeight::Kind::Equal), .value = earlier_weight_};
  return close_with(accumulates() ? ranks.mean(total) : 0, 0);
}

Window::Factors Window::rescale(double scale, double weight) {
  const double earlier = scale_.value_or(0);
  scale_ = scale;
  return {.accumulated = earlier > 0 ? scale / earlier : 1, .loss = weight * scale};
}

Window::Factors Window::close_with(double total, double weight) {
  if (sums_) total /= static_cast<double>(std::max<int64_t>(micro_batches_, 1));
  Factors factors = rescale(total > 0 ? 1 / total : 0, weight);
  if (total > 0) factors.loss = weight / total;  // Exactly 1 where they are equal.
  scale_.reset();
  closed_ = true;
  return factors;
}

}  // namespace accel::detail
