#pragma once

#include "weights/sharding/sharded_gradient.hpp"

namespace accel::detail {

/// Ties the program's tensor to this rank's shard of it.
///
/// Under ZeRO stage 3 the program's tensor is a stand-in that gathers on use. Otherwise it *stays
/// whole*, and the shard is a view of it. So does a weight to which the program has given memory of
/// its own with `set_data`: updates then reach that memory, as they would in one process.
class ShardedWeight {
 public:
  /// How the program's tensor gets its values.
  struct Keeping {
    /// The unit that holds the shard. Null for a weight that stays whole.
    std::shared_ptr<Unit> home{};
    /// The unit that a forward gathers, if it differs from `home` by having low-precision members.
    std::shared_ptr<Unit> mixed{};
    /// Gives the weight a `LowPrecisionForm`, which is part of `mixed` or else stays whole. The
    /// exact values are then gathered only for an operation that needs them.
    std::optional<at::ScalarType> low_precision{};
    LowPrecisionForm::Readers readers{};
  };

  /// Takes the shard out of the weight's tensor.
  ShardedWeight(Weight& weight, int64_t id, const std::shared_ptr<ShardGroup>& group,
                const Keeping& keeping);
  ~ShardedWeight() {
    if (std::uncaught_exceptions() > 0) group_->gatherer.keep_units();
  }

  [[nodiscard]] int64_t id() const { return id_; }
  [[nodiscard]] Weight& weight() const { return weight_; }
  [[nodiscard]] ShardedGradient& gradient() { return gradient_; }
  [[nodiscard]] bool stays_whole() const;
  [[nodiscard]] const at::Tensor& shard() const { return shard_; }

  /// Throws if the program has changed the tensor's shape, dtype or device.
  void require_same_kind() const;
  /// The shard, brought up to date with whatever the program has done to its tensor.
  const at::Tensor& current();
  /// The full-size tensor that must be gathered anew after an update, if this rank keeps one.
  [[nodiscard]] const at::Tensor& full_copy() const;
  /// Gives a weight that does not stay whole new values. All ranks must pass the same.
  void overwrite(const at::Tensor& slice) const;

  /// Whether backward has left a full-size gradient that has yet to be reduce-scattered.
  [[nodiscard]] bool has_unreduced_gradient() const;
  /// Moves that gradient, or else zeros, into a reduction whose result is added to the shard's
  /// gradient. A first result goes into `bucket_memory`, if that is defined.
  [[nodiscard]] PartedTensor start_reduction(const at::Tensor& bucket_memory);

 private:
  at::Tensor make_stand_in(const Keeping& keeping);

  Weight& weight_;
  int64_t id_;
  std::shared_ptr<ShardGroup> group_;
  ShardedGradient gradient_;
  at::Tensor shard_;
  // Both are undefined unless the weight is gathered on use.
  at::Tensor stand_in_;
  at::Tensor shard_in_unit_;
  /// The shard of a weight that stays whole, where it cannot be a view: offloaded, or in another
  /// order.
  at::Tensor separate_shard_;
  /// Full-size and in low precision. Undefined if that form is gathered on use, or there is none.
  at::Tensor rounded_;
  std::optional<LowPrecisionForm> low_precision_;
  at::Tensor gradient_memory_;
};

}  // namespace accel::detail
