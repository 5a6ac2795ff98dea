#pragma once

#include "weights/weight.hpp"

namespace accel::detail {

class BucketSlot;

/// Gradients that are all-reduced in one call. Its members own it.
struct Bucket {
  int64_t index = 0;
  at::Tensor memory;
  std::vector<BucketSlot*> members;
  /// It took part in the last two reductions, so an overlapped reduction starts it unasked.
  bool regular = false;
  bool reduced_last_time = true;
  /// Expected members that backward has not reached yet.
  int64_t waiting_for = 0;
  bool in_flight = false;
};

/// One weight's place in a bucket, from its first reduction on. `GradientReducer` manages it.
class BucketSlot final : public Weight::Attachment {
 public:
  explicit BucketSlot(Weight& weight) : weight_(weight) {}
  BucketSlot(const BucketSlot&) = delete;
  BucketSlot& operator=(const BucketSlot&) = delete;
  ~BucketSlot() override { dissolve_bucket(); }

  static BucketSlot& of(Weight& weight) { return weight.attachment<BucketSlot>(); }

  [[nodiscard]] const Weight& weight() const { return weight_; }
  /// The slot's memory in the weight's shape, which is the gradient after a reduction. Undefined
  /// while the weight has no bucket.
  [[nodiscard]] const at::Tensor& view() const { return view_; }
  /// Another tensor over the slot's memory. Unlike `view()`, it stays there if someone keeps it.
  [[nodiscard]] at::Tensor alias() const;
  /// Whether it has a bucket that no reduction is working on.
  [[nodiscard]] bool is_idle() const { return bucket_ && !bucket_->in_flight; }
  /// Whether the gradient is something other than the result of the last reduction.
  [[nodiscard]] bool has_local_gradient() const;

  /// For backward to compute the gradient in: an `alias()`, which moves out if it is still alive
  /// when the slot is next written. Undefined if the memory is taken.
  at::Tensor lend();
  /// Moves the gradient into the slot, if there is one and it is not sparse.
  void take_gradient();
  /// Makes the result of a sparse reduction the gradient.
  void set_sparse_mean(at::Tensor mean);
  void on_gradient_dropped() override { sparse_mean_.reset(); }

 private:
  friend class GradientReducer;

  [[nodiscard]] at::Tensor& gradient() const { return weight_.local().mutable_grad(); }
  [[nodiscard]] bool is_sparse() const { return gradient().defined() && gradient().is_sparse(); }
  /// Takes all members out of this slot's bucket. The next reduction gives them new ones.
  void dissolve_bucket();
  void make_writable();
  [[nodiscard]] bool has_lent() const { return lent_ && !lent_->expired(); }
  void end_loan();
  void copy_gradient();
  /// Makes the slot hold this rank's contribution: the gradient, even a sparse one, or zeros.
  void fill();
  /// After an overlapped reduction: adds what backward produced too late for it.
  void add_late_gradient();

  Weight& weight_;
  std::shared_ptr<Bucket> bucket_;
  at::Tensor memory_;
  at::Tensor view_;
  at::Tensor sparse_mean_;
  std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> lent_;
  /// Some rank's backward reached the weight in the last reduction, so an overlapped one waits for
  /// it.
  bool is_expected_ = false;
  /// In the reduction under way, the slot includes a gradient of this rank's.
  bool is_sent_ = false;
  /// Reduce-scatters that are still writing to the gradient.
  int writers_ = 0;
};

}  // namespace accel::detail
