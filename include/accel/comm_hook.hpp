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

/// A group of this rank's gradients that are reduced together. Valid during a call of a `CommHook`.
class GradBucket {
 public:
  GradBucket(const GradBucket&) = delete;
  GradBucket& operator=(const GradBucket&) = delete;
  ~GradBucket() = default;

  /// The bucket's number. It is the same in every call and on every rank, so a hook can use it as a
  /// key for its state.
  [[nodiscard]] int64_t index() const;
  /// One flat tensor that holds all of the bucket's gradients, with zeros as padding between them.
  [[nodiscard]] const at::Tensor& buffer() const;
  /// Views of `buffer()` in the shapes of `parameters()`.
  [[nodiscard]] std::vector<at::Tensor> gradients() const;
  [[nodiscard]] std::vector<at::Tensor> parameters() const;
  /// The loss scale that the gradients are multiplied by. Scaled gradients may overflow. If any
  /// rank has an infinity or NaN, the hook's result must contain at least one.
  [[nodiscard]] double loss_scale() const { return loss_scale_; }

  /// Reduces `tensor` over the ranks, in place. A hook must not call the `Accelerator`'s
  /// collectives.
  void all_reduce(const at::Tensor& tensor, Reduction reduction) const;
  /// Returns the ranks' tensors, stacked on a new dim 0.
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
