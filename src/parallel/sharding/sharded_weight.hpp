#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

#include "parallel/replica.hpp"
#include "parallel/sharding/shard_group.hpp"

namespace accel::detail {

/// Ties the program's tensor, `Parameter::original`, to this rank's shard, `Parameter::weight`.
///
/// Backward leaves whole gradients on the original, from where they are reduced into the shard's.
/// Between accel's calls the original's gradient is then a placeholder, through which the program
/// can clear the shard's but not read it.
class ShardedWeight : public std::enable_shared_from_this<ShardedWeight> {
 public:
  /// Takes the shard out of the original. With a `unit`, the original is gathered on use; without,
  /// it stays whole. Either way it is then of `dtype`.
  ShardedWeight(Parameter& parameter, int64_t id, const std::shared_ptr<ShardGroup>& group,
                const std::shared_ptr<Unit>& unit, at::ScalarType dtype);
  ShardedWeight(const ShardedWeight&) = delete;
  ShardedWeight& operator=(const ShardedWeight&) = delete;
  ~ShardedWeight();

  [[nodiscard]] int64_t id() const { return id_; }
  [[nodiscard]] const ShardLayout& layout() const { return layout_; }
  [[nodiscard]] bool stays_whole() const { return !stand_in_.defined(); }

  /// The shard, with whatever the program has written to a weight that stays whole.
  const at::Tensor& current();
  /// For a weight that stays whole: what renews it from the shards.
  [[nodiscard]] PartedTensor for_publishing() const;

  /// Applies what the program has done to the placeholder, and takes that away.
  void hide_placeholder();
  void show_placeholder();

  /// One that has not been reduced yet.
  [[nodiscard]] bool has_whole_gradient() const;
  /// Moves it, or else zeros, into a reduction whose result becomes part of the shard's gradient.
  [[nodiscard]] PartedTensor take_whole_gradient();

 private:
  [[nodiscard]] bool is_lowered() const { return dtype_ != layout_.dtype; }
  void require_unchanged() const;

  Parameter& parameter_;
  int64_t id_;
  ShardLayout layout_;
  at::ScalarType dtype_;
  /// Of a weight that stays whole: the shard is not a view of it.
  bool is_apart_;
  at::Tensor stand_in_;
  at::Tensor placeholder_;
  /// What `show_placeholder` left as the original's gradient, if the shard has one.
  at::Tensor shown_;
  at::Tensor gradient_memory_;
};

}  // namespace accel::detail
