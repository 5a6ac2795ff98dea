#pragma once

#include <accel/processes.hpp>

#include <functional>
#include <vector>

namespace accel {

namespace detail {
class Communicator;
struct Bucket;
class GradientReducer;
}  // namespace detail

/// Some gradients of this rank, during a call of a `CommHook`.
class GradBucket {
 public:
  GradBucket(const GradBucket&) = delete;
  GradBucket& operator=(const GradBucket&) = delete;
  ~GradBucket() = default;

  /// The same for the same gradients in every call and on every rank, so it can key a hook's state.
  [[nodiscard]] int64_t index() const;
  /// One vector that holds all the gradients, with some zeros between them.
  [[nodiscard]] const at::Tensor& buffer() const;
  /// Views of `buffer()` in the shapes of `parameters()`.
  [[nodiscard]] std::vector<at::Tensor> gradients() const;
  [[nodiscard]] std::vector<at::Tensor> parameters() const;
  /// What the scaler has multiplied the gradients by. They may then hold infinities, and a hook
  /// must leave at least one infinity or NaN if any rank has one.
  [[nodiscard]] double loss_scale() const { return loss_scale_; }

  /// Collectives for use in a hook, which must not call the `Accelerator`'s. The first works in
  /// place; the second stacks the ranks' tensors on a new dim 0.
  void all_reduce(const at::Tensor& tensor, Reduction reduction) const;
  [[nodiscard]] at::Tensor all_gather(const at::Tensor& tensor) const;

 private:
  friend detail::GradientReducer;
  GradBucket(const detail::Bucket& bucket, detail::Communicator& ranks, double loss_scale)
      : bucket_(&bucket), ranks_(&ranks), loss_scale_(loss_scale) {}

  const detail::Bucket* bucket_;
  detail::Communicator* ranks_;
  double loss_scale_;
};

/// Replaces a bucket's gradients by their mean over the ranks, or by an estimate of it that is the
/// same on all ranks. When reductions overlap backward, it runs on another thread. Sparse
/// gradients are in no bucket, and get their exact mean.
using CommHook = std::function<void(const GradBucket&)>;

}  // namespace accel
