#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

#include "weights/sharding/shard_group.hpp"
#include "weights/weight.hpp"

namespace accel::detail {

/// Ties the program's tensor, `Parameter::original`, to this rank's shard, `Parameter::weight`.
///
/// Backward leaves whole gradients on the original, from where they are reduced into the shard's.
/// Between accel's calls the original's gradient is then a placeholder, through which the program
/// can clear the shard's but not read it.
class ShardedWeight : public std::enable_shared_from_this<ShardedWeight> {
 public:
  /// How the whole weight comes about.
  struct Keeping {
    /// Holds the shard. Null for a weight that stays whole.
    std::shared_ptr<Unit> home{};
    /// The unit that a forward gathers, if it differs from `home` by having low-precision members.
    std::shared_ptr<Unit> mixed{};
    /// Gives the weight a `LowPrecisionForm`. That is part of `mixed`, or else stays whole. The
    /// exact values are then gathered only for an operation that needs them.
    std::optional<at::ScalarType> low_precision{};
    LowPrecisionForm::Readers readers{};
  };

  /// Takes the shard out of the original.
  ShardedWeight(Parameter& parameter, int64_t id, const std::shared_ptr<ShardGroup>& group,
                const Keeping& keeping);
  ShardedWeight(const ShardedWeight&) = delete;
  ShardedWeight& operator=(const ShardedWeight&) = delete;
  ~ShardedWeight();

  [[nodiscard]] int64_t id() const { return id_; }
  [[nodiscard]] const ShardLayout& layout() const { return layout_; }
  [[nodiscard]] bool stays_whole() const { return !stand_in_.defined(); }

  /// The shard, with whatever the program has written to a weight that stays whole.
  const at::Tensor& current();
  /// What renews a whole copy from the shards, if this rank keeps one.
  [[nodiscard]] std::optional<PartedTensor> for_publishing() const;
  /// Gives a weight that does not stay whole new values. All ranks must pass the same.
  void overwrite(const at::Tensor& whole) const;

  /// Applies what the program has done to the placeholder, and takes that away.
  void hide_placeholder();
  void show_placeholder();

  /// One that has not been reduced yet.
  [[nodiscard]] bool has_whole_gradient() const;
  /// Moves it, or else zeros, into a reduction whose result becomes part of the shard's gradient.
  [[nodiscard]] PartedTensor take_whole_gradient();

 private:
  /// Returns the tensor that the original becomes.
  at::Tensor make_stand_in(const std::shared_ptr<ShardGroup>& group, const Keeping& keeping);
  void require_unchanged() const;

  Parameter& parameter_;
  int64_t id_;
  ShardLayout layout_;
  /// Of a weight that stays whole: the shard is not a view of it.
  bool is_apart_;
  at::Tensor stand_in_;
  /// Whole and in low precision. Undefined if it is gathered on use, or there is none.
  at::Tensor rounded_;
  std::optional<LowPrecisionForm> low_precision_;
  at::Tensor placeholder_;
  /// What `show_placeholder` left as the original's gradient, if the shard has one.
  at::Tensor shown_;
  at::Tensor gradient_memory_;
};

}  // namespace accel::detail
