#include "parallel/data/bucket.hpp"

#include <ATen/ops/empty.h>

#include "base/report.hpp"
#include "torch_internals/cpu_loops.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {

at::Tensor BucketSlot::alias() const { return place_in(memory_, view_); }

bool BucketSlot::has_local_gradient() const {
  const at::Tensor& own = gradient();
  return own.defined() &&
         (weight_.has_new_gradient() || (!own.is_same(view_) && !own.is_same(sparse_mean_)));
}

at::Tensor BucketSlot::lend() {
  if (!is_idle() || gradient().defined() || has_lent()) return {};
  make_writable();
  at::Tensor place = alias();
  lent_ = place.storage().getWeakStorageImpl();
  return place;
}

void BucketSlot::end_loan() {
  if (auto storage = lent_ ? lent_->lock() : nullptr)
    move_to_own_memory(at::empty({0}, view_.options()).set_(c10::Storage(std::move(storage))));
  lent_.reset();
}

void BucketSlot::take_gradient() {
  if (!is_sparse()) copy_gradient();
}

void BucketSlot::set_sparse_mean(at::Tensor mean) { gradient() = sparse_mean_ = std::move(mean); }

void BucketSlot::dissolve_bucket() {
  const auto bucket = bucket_;
  if (!bucket) return;
  for (BucketSlot* member : bucket->members) {
    member->end_loan();
    member->bucket_.reset();
    member->memory_ = member->view_ = at::Tensor();
  }
}

void BucketSlot::make_writable() {
  const at::Tensor& local = weight_.local();
  if (view_.scalar_type() != local.scalar_type() || view_.sizes() != local.sizes()) {
    fail(
        "the weight {} was {} when training began and is now {}. Convert or resize a model before "
        "prepare().",
        weight_.name(), describe(view_), describe(local));
  }
  end_loan();
  // In plain LibTorch a gradient that the program has kept survives zero_grad() and the next
  // backward. So it moves out, rather than be overwritten.
  if (is_referenced_elsewhere(view_)) {
    move_to_own_memory(view_);
    view_ = alias();
  }
}

void BucketSlot::copy_gradient() {
  at::Tensor& own = gradient();
  if (!own.defined() || own.is_same(view_)) return;
  if (lent_ && storage_identity(own) == lent_->_unsafe_get_target() &&
      own.strides() == view_.strides()) {
    own = view_;
    return;
  }
  make_writable();
  if (is_dense(own) && same_memory_order(own, view_) && own.dtype() == view_.dtype()) {
    copy_elements(view_, own, {.begin = 0, .end = view_.numel()});
  } else if (own.layout() == at::kStrided) {
    view_.copy_(own.detach());
  } else {
    view_.zero_().add_(own.detach());
  }
  own = view_;
}

void BucketSlot::fill() {
  copy_gradient();
  if (gradient().defined()) {
    is_sent_ = true;
  } else {
    make_writable();
    view_.zero_();
  }
}

void BucketSlot::add_late_gradient() {
  at::Tensor& late = gradient();
  if (late.defined()) view_.add_(late.detach());
  is_sent_ = is_sent_ || late.defined();
  late = view_;
}

}  // namespace accel::detail
