#include "training/window_gradient.hpp"

#include "base/report.hpp"
#include "parallel/data/bucket.hpp"
#include "torch_internals/lazy_copy.hpp"
#include "weights/sharding/sharded_weight.hpp"

namespace accel::detail {
namespace {

// Leaves `term` undefined.
void move_into_sum(at::Tensor& sum, at::Tensor& term) {
  at::Tensor taken = std::exchange(term, {});
  if (!taken.defined()) return;
  if (!sum.defined()) {
    sum = std::move(taken);
  } else if (sum.is_sparse()) {
    sum = taken + sum;
  } else {
    sum.add_(taken);
  }
}

const void* data_of(const at::Tensor& gradient) {
  return gradient.has_storage() ? gradient.const_data_ptr() : nullptr;
}

// A sparse tensor has no storage.
const void* holder_of(const at::Tensor& gradient) {
  return gradient.is_sparse() ? identity(gradient) : storage_identity(gradient);
}

// Clipping would replace a sparse copy that is not coalesced.
at::Tensor copy_to_show(at::Tensor& sum) {
  if (sum.is_sparse()) sum = sum.coalesce();
  return lazy_copy(sum);
}

}  // namespace

WindowGradient::Shown::Shown(const at::Tensor& gradient)
    : storage(holder_of(gradient)), data(data_of(gradient)), writes(gradient) {}

template <typename Visit>
void WindowGradient::for_each(Visit visit) {
  visit(weight_.local().mutable_grad(), sums_[0]);
  if (weight_.sharded() != nullptr) visit(weight_.tensor().mutable_grad(), sums_[1]);
}

void WindowGradient::open() {
  release();
  for_each([](at::Tensor& gradient, Sums& sums) { sums.earlier = std::exchange(gradient, {}); });
  weight_.set_has_new_gradient(false);
}

WindowGradient::Clearing WindowGradient::find_clearing(bool is_open) {
  Clearing found = Clearing::None;
  for_each([&](const at::Tensor& gradient, const Sums& sums) {
    const auto& shown = sums.shown;
    if (!gradient.defined()) {
      if (shown) found = Clearing::Reset;
      return;
    }
    const bool is_foreign =
        !shown || shown->storage != holder_of(gradient) || (is_open && weight_.has_new_gradient());
    // A write through data() counts in no version, but moves a lazy copy to other memory.
    const bool may_differ = is_foreign || shown->writes.was_written() ||
                            shown->data != data_of(gradient) ||
                            (!is_open && weight_.sharded() == nullptr && !lacks_copy_);
    if (!may_differ) return;
    // An edit may leave only zeros in one rank's shard, which must not count as clearing.
    const bool is_edited_shard = &sums == sums_.data() && weight_.sharded() != nullptr &&
                                 weight_.sharded()->gradient().was_left_nonzero();
    if (!is_edited_shard && is_cleared(gradient)) {
      found = std::max(found, Clearing::Zeroed);
    } else if (is_foreign && is_open) {
      fail(
          "the gradient of {} did not come from accelerator.backward(), so it cannot be averaged "
          "over the accumulation window. Replace loss.backward() by accelerator.backward(loss), "
          "and assign gradients only where sync_gradients() is true.",
          weight_.name());
    }
  });
  return found;
}

bool WindowGradient::follow_clearing(bool spares) {
  const Clearing clearing = find_clearing(/*is_open=*/true);
  weight_.set_has_new_gradient(false);
  if (clearing == Clearing::None) return false;
  const bool is_spared = spares && !is_stepped_inside_windows_;
  const auto drop = [&](at::Tensor& sum) {
    if (clearing == Clearing::Reset) sum.reset();
    if (sum.defined()) sum.zero_();
  };
  for_each([&](at::Tensor& gradient, Sums& sums) {
    if (is_spared) move_into_sum(sums.seen, sums.unseen);
    drop(sums.unseen);
    if (!earlier_is_seen_) drop(sums.earlier);
    if (clearing == Clearing::Reset) gradient.reset();
    if (gradient.defined()) gradient.zero_();
  });
  watch();
  const bool had_unseen = std::exchange(has_unseen_, false);
  has_spared_ = has_spared_ || (is_spared && had_unseen);
  return had_unseen && !is_spared;
}

void WindowGradient::hide() {
  for_each([](at::Tensor& gradient, Sums& sums) {
    gradient.reset();
    sums.shown.reset();
  });
}

void WindowGradient::scale(double factor) {
  for (const Sums& sums : sums_) {
    if (sums.seen.defined()) sums.seen.mul_(factor);
    if (sums.unseen.defined()) sums.unseen.mul_(factor);
  }
}

void WindowGradient::collect() {
  for_each([&](at::Tensor& gradient, Sums& sums) {
    has_unseen_ = has_unseen_ || gradient.defined();
    move_into_sum(sums.unseen, gradient);
    if (sums.unseen.defined()) {
      gradient = copy_to_show(sums.unseen);
    } else if (sums.earlier.defined() && !earlier_is_seen_) {
      gradient = copy_to_show(sums.earlier);
    }
  });
  weight_.set_has_new_gradient(false);
  watch();
}

void WindowGradient::keep() {
  // The loop steps in every micro-batch after all, so its clearing was meant.
  const bool drops_spared = std::exchange(has_spared_, false);
  const bool has_room = BucketSlot::of(weight_).is_idle();
  for_each([&](at::Tensor& gradient, Sums& sums) {
    if (drops_spared) sums.seen.reset();
    if (has_room && &sums == sums_.data() && !sums.seen.defined()) {
      // The bucket's memory is idle until the window closes.
      std::swap(gradient, sums.unseen);
      BucketSlot::of(weight_).take_gradient();
      std::swap(gradient, sums.unseen);
    }
    move_into_sum(sums.seen, sums.unseen);
  });
  has_unseen_ = false;
  earlier_is_seen_ = true;
  is_stepped_inside_windows_ = true;
}

void WindowGradient::close(bool keeps_copy) {
  for_each([&](at::Tensor& gradient, Sums& sums) {
    move_into_sum(earlier_is_seen_ ? sums.seen : sums.unseen, sums.earlier);
    gradient = std::exchange(sums.seen, {});
    if (gradient.defined() && keeps_copy) sums.seen = gradient.clone();
    lacks_copy_ = lacks_copy_ || (gradient.defined() && !keeps_copy);
    move_into_sum(gradient, sums.unseen);
    if (!gradient.defined()) return;
    own_memory(gradient);
    weight_.set_has_new_gradient(true);
  });
  has_unseen_ = false;
}

void WindowGradient::watch() {
  for_each([](const at::Tensor& gradient, Sums& sums) {
    sums.shown = gradient.defined() ? std::optional<Shown>(gradient) : std::nullopt;
  });
}

void WindowGradient::restore(double factor) {
  const bool is_frozen = !weight_.tensor().requires_grad();
  is_only_restored_ = is_only_restored_ && is_frozen;
  const bool holds_any = lacks_copy_ || sums_[0].seen.defined() || sums_[1].seen.defined();
  const Clearing clearing = holds_any ? find_clearing(/*is_open=*/false) : Clearing::None;
  if (clearing == Clearing::None) return;
  if (lacks_copy_) {
    fail(
        "the gradient of {} was cleared between two backward() calls in the last micro-batch of a "
        "window, which has lost the earlier ones. Make the same calls in every micro-batch, or "
        "take the first gradient with torch::autograd::grad().",
        weight_.name());
  }
  for_each([&](at::Tensor& gradient, const Sums& sums) {
    if (sums.seen.defined()) gradient = sums.seen * factor;
  });
  weight_.set_has_new_gradient(true);
  undone_ = clearing;
  is_only_restored_ = is_frozen;
}

void WindowGradient::release() {
  sums_ = {};
  has_unseen_ = has_spared_ = earlier_is_seen_ = lacks_copy_ = is_only_restored_ = false;
  undone_ = Clearing::None;
}

void WindowGradient::expire() {
  if (undone_ == Clearing::Reset) hide();
  for_each([&](const at::Tensor& gradient, const Sums& /*sums*/) {
    if (undone_ == Clearing::Zeroed && gradient.defined()) gradient.zero_();
  });
  release();
}

}  // namespace accel::detail
