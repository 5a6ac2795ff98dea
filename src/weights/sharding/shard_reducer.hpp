#pragma once

#include <exception>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "weights/sharding/sharded_weight.hpp"

namespace accel::detail {

/// What becomes of a shard's gradient after the reduce-scatter, such as its average over replicas.
class ShardGradientListener {
 public:
  virtual ~ShardGradientListener() = default;
  /// A reduce-scatter begins. Returns the memory that it should fill, which may be undefined.
  virtual at::Tensor before_reduction(Weight& weight) = 0;
  virtual void after_reduction(Weight& weight) = 0;
  /// No rank of the shard group has a reduction under way or asked for.
  virtual void on_reductions_finished() = 0;
  /// No rank had a gradient for the last reduction, and the shard has lost the zeros that it got.
  virtual void on_reduction_undone(Weight& weight) = 0;
};

/// Collects the gradients that backward finishes, and has them reduce-scattered in batches. The
/// exchange's mutex must be held, and placeholders hidden.
class ShardReducer {
 public:
  using Weights = std::map<int64_t, std::weak_ptr<ShardedWeight>>;

  ShardReducer(ShardGroup& group, const Weights& weights) : group_(group), weights_(weights) {}

  /// What a weight's gradient takes in a reduction, where 16-bit values are added in float32.
  static int64_t reduced_bytes(const Weight& weight);

  void set_listener(ShardGradientListener* listener) { listener_ = listener; }
  /// A batch has at most this size, unless it is one weight.
  void set_batch_bytes(int64_t bytes) { batch_bytes_ = bytes; }

  void add(const ShardedWeight& weight);
  /// Asks for all gradients that are still unreduced.
  void flush_all();
  void drop_batch();

  // The exchange's handlers.
  bool serve(std::span<const int64_t> ids, bool is_scheduled);
  void check_scheduled(bool some_lacked);
  void note_rest() const {
    if (listener_ != nullptr) listener_->on_reductions_finished();
  }
  [[nodiscard]] std::shared_ptr<void> hold(std::span<const int64_t> ids) const;

  /// The error with which a reduction could not get memory, if any. This rank has then taken part
  /// all the same, but its gradients are wrong.
  std::exception_ptr take_error() { return std::exchange(error_, nullptr); }

 private:
  /// A weight that a schedule has reduced, as it was before that.
  struct Scheduled {
    std::weak_ptr<ShardedWeight> weight;
    bool had_shard_gradient = false;
    bool had_new_gradient = false;
    bool has_sent = false;
  };

  [[nodiscard]] std::shared_ptr<ShardedWeight> find(int64_t id) const;
  void flush();
  PartedTensor start_reduction(ShardedWeight& sharded);

  ShardGroup& group_;
  const Weights& weights_;
  ShardGradientListener* listener_ = nullptr;
  int64_t batch_bytes_ = 0;
  std::vector<int64_t> batch_;
  int64_t waiting_bytes_ = 0;
  std::map<int64_t, Scheduled> scheduled_;
  std::exception_ptr error_;
};

}  // namespace accel::detail
