#pragma once

#include <atomic>
#include <functional>

#include "parallel/data/gradient_reducer.hpp"
#include "weights/weight_store.hpp"

namespace accel::detail {

/// Averages gradients over the data-parallel ranks: by all-reduce, or by reduce-scatter for sharded
/// weights. The store's placeholders must be hidden around every call that concerns gradients.
class DataParallel final : ShardGradientListener {
 public:
  /// Collective. The second settings are for the average of shards over their replicas.
  DataParallel(WeightStore& store, GradientReducer::Settings settings,
               GradientReducer::Settings for_shards);
  ~DataParallel() override {
    if (sharding_ != nullptr) sharding_->reducer().set_listener(nullptr);
  }

  /// Starts getting ready for a backward, which `sends` gradients or not.
  void expect_backward(bool sends) {
    sends_ = sends;
    has_met_ = false;
  }
  /// Collective. A `require_same` of `ranks()`, which also serves as the one that a backward may
  /// need before it sends gradients.
  Vote meet_for_backward(std::string_view operation, std::string_view remedy = {}, Vote own = {});
  /// Collective. Meets unless the ranks have, if the backward sends sharded gradients.
  void meet_if_sharded();

  /// Runs a `backward` that closes no window. Collective if `reduces_early()` and it `may_send`.
  void accumulate_gradients(const std::function<void()>& backward, bool may_send);
  /// Whether every micro-batch's gradients are reduced, as from ZeRO stage 2 on.
  [[nodiscard]] bool reduces_early() const;
  /// Collective. Runs `backward`, then averages all gradients over `ranks()`. Returns true only if
  /// `fingerprint`, which it calls after backward, gives the same on all ranks.
  bool reduce_gradients(
      const std::function<void()>& backward, double loss_scale,
      c10::function_ref<int64_t()> fingerprint = [] { return 0; });
  /// Collective. Drops every gradient, and whatever a failed step left under way.
  void drop_gradients();

  /// Whether backward or the program has made a gradient since the last reduction.
  [[nodiscard]] bool has_local_gradients();
  /// Makes the next reduction take every gradient, since the program may have written to them.
  void distrust_gradients();
  /// Throws if the program has changed a gradient that a plain `loss.backward()` made.
  void settle_plain_gradients();

  /// For local SGD: while this is set, each rank keeps its own gradients.
  void set_local(bool local) { is_local_ = local; }
  [[nodiscard]] bool is_local() const { return is_local_; }
  /// Collective. Gives the trainable ones among these weights their mean over the ranks.
  void average_weights(const WeightList& weights) const;

  /// The ranks whose gradients are averaged at present.
  [[nodiscard]] Communicator& ranks() const { return is_local_ ? *alone_ : *groups_.gradient; }
  [[nodiscard]] GradientReducer& reducer() { return reducer_; }
  /// All ranks must call it, and not while a reduction is under way.
  void stop_overlapping();

 private:
  at::Tensor before_reduction(Weight& weight) override;
  void after_reduction(Weight& weight) override;
  void on_reductions_finished() override;
  void on_reduction_undone(Weight& weight) override { GradientReducer::forget_gradient(weight); }
  void require_reduced_shards();
  void on_gradient(Weight& weight);
  void run_backward(const std::function<void()>& backward, bool reduces);
  [[nodiscard]] bool reduces_nothing() const { return ranks().size() == 1 && sharding_ == nullptr; }

  WeightStore& store_;
  const Groups& groups_;
  Sharding* sharding_;
  std::shared_ptr<Communicator> alone_ = make_single_communicator();
  bool is_local_ = false;
  bool is_in_own_backward_ = false;
  bool sends_ = false;
  bool has_met_ = false;
  std::atomic<bool> has_plain_gradients_ = false;
  /// After a backward has failed here, the other ranks may still reduce these weights' gradients.
  std::vector<std::shared_ptr<Weight>> abandoned_;
  GradientReducer reducer_;
  /// Under hybrid sharding, averages the shards' gradients over the replicas.
  std::optional<GradientReducer> replica_reducer_;
};

}  // namespace accel::detail
