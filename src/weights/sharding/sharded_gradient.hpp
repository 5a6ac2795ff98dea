#pragma once

#include "weights/sharding/shard_group.hpp"
#include "weights/weight.hpp"

namespace accel::detail {

/// What the program finds in a sharded weight's `grad()` once the gradient has been
/// reduce-scattered. It is a placeholder, which gathers the shards for each operation and passes
/// writes on to them.
class ShardedGradient {
 public:
  /// All ranks must make theirs in one order.
  ShardedGradient(const Weight& weight, const std::shared_ptr<ShardGroup>& group);
  ShardedGradient(const ShardedGradient&) = delete;
  ShardedGradient& operator=(const ShardedGradient&) = delete;
  ~ShardedGradient();

  /// If the program has assigned another weight's placeholder to `grad()`, replaces it by a copy.
  void copy_foreign_placeholder() const;
  /// Takes the placeholder away. If the program has cleared or replaced it, drops the shard's
  /// gradient.
  void hide();
  void show();

  /// For a change of the shard's gradient that the ranks do not make together.
  void note_change() const { ++shared_->changes; }
  /// For a reduction into the shard's gradient.
  void note_reduction() const { *shared_ = {.shard = shared_->shard}; }
  /// Whether the program's last write left an element other than 0, perhaps on another rank.
  [[nodiscard]] bool was_left_nonzero() const { return shared_->was_left_nonzero; }

 private:
  class Guard;
  /// What the placeholder needs, which may outlive the weight.
  struct Shared {
    /// The shard's gradient as it was last shown. It usually outlives `zero_grad`, so that a rank
    /// that has gone ahead can still send it to one that reads alone.
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> shard{
        at::Tensor().getIntrusivePtr()};
    int64_t changes = 0;
    bool was_left_nonzero = false;
  };
  void make_placeholder();

  const Weight& weight_;
  std::shared_ptr<ShardGroup> group_;
  std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
  std::shared_ptr<Unit> unit_;
  at::Tensor placeholder_;
  /// What `show` left in `grad()`, if the shard has a gradient.
  at::Tensor shown_;
};

}  // namespace accel::detail
