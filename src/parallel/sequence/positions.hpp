// Which positions of a sequence each context-parallel rank has.
//
// A gradient counts as the mean over these ranks. So one of a whole tensor may differ between them,
// one of a rank's own positions is multiplied by their number, and the weights' are averaged.
#pragma once

#include <array>

#include "parallel/tensor/exchanges.hpp"
#include "weights/layout.hpp"

namespace accel::detail {

/// The sequence is cut into two chunks for each rank. Rank r has the r-th from the start and the
/// r-th from the end, so that all have the same work under a causal mask.
class Positions {
 public:
  /// `length` is at least twice the group's size.
  Positions(std::shared_ptr<const TensorGroup> group, int64_t length);

  [[nodiscard]] const std::shared_ptr<const TensorGroup>& group() const { return group_; }
  [[nodiscard]] int64_t length() const { return length_; }
  [[nodiscard]] std::array<Range, 2> chunks(int rank) const;
  [[nodiscard]] int64_t count(int rank) const;
  [[nodiscard]] int64_t own_count() const { return count(group_->rank); }

  /// This rank's positions of `dim`.
  [[nodiscard]] at::Tensor take(const at::Tensor& whole, int64_t dim) const;
  /// Collective in forward and backward.
  [[nodiscard]] at::Tensor gather(const at::Tensor& own, int64_t dim) const;

  /// Adds zeros up to the most positions that any rank has.
  [[nodiscard]] at::Tensor padded(const at::Tensor& own, int64_t dim) const;
  /// From all ranks' padded positions, one rank after the other, to the sequence, and back.
  [[nodiscard]] at::Tensor in_order(const at::Tensor& by_rank, int64_t dim) const;
  [[nodiscard]] at::Tensor by_rank(const at::Tensor& whole, int64_t dim) const;

 private:
  std::shared_ptr<const TensorGroup> group_;
  int64_t length_;
  int64_t most_ = 0;
  /// For each padded place its position, which is 0 for padding, and for each position its place.
  at::Tensor positions_;
  at::Tensor places_;
};

/// Adds zeros at the end of `dim`.
at::Tensor padded_to(const at::Tensor& tensor, int64_t dim, int64_t size);

}  // namespace accel::detail
