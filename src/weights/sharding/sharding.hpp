#pragma once

#include <accel/detail/model_tensors.hpp>

#include <map>
#include <memory>
#include <span>
#include <vector>

#include "weights/sharding/shard_reducer.hpp"

namespace accel::detail {

/// The mesh's shard axis. It reduce-scatters gradients, and all-gathers updated shards. The ZeRO
/// stage only sets how long full-size gradients and weights live.
class Sharding {
 public:
  struct Settings {
    int stage = 0;
    /// The dtype of the weights that a `UnitPlan` marks as low-precision.
    std::optional<at::ScalarType> low_precision{};
    LowPrecisionForm::Readers readers{};
    bool overlap = false;
    /// Gradients are reduce-scattered in batches of this size, or of the largest unit's.
    std::function<int64_t(int64_t model_bytes)> batch_bytes{};
    Gatherer::Settings prefetch{};
  };

  /// Weights that are gathered together.
  struct UnitPlan {
    /// Each with whether a forward uses it in low precision.
    std::vector<std::pair<Weight*, bool>> members;
    /// The indices of the units around this one.
    std::vector<size_t> enclosing;
  };

  /// Collective.
  Sharding(const Job& job, Settings settings);
  Sharding(const Sharding&) = delete;
  Sharding& operator=(const Sharding&) = delete;
  ~Sharding();

  [[nodiscard]] int stage() const { return settings_.stage; }
  [[nodiscard]] ShardGroup& group() const { return *group_; }
  [[nodiscard]] ShardReducer& reducer() { return reducer_; }
  /// Whether gathers travel in messages, rather than through memory that the ranks share.
  [[nodiscard]] bool sends_units() const;

  /// Collective. Shards the weights with rank 0's values, and hands each result to `keep`. It takes
  /// them one at a time, so a model that was never allocated is never whole.
  void shard(std::span<const UnitPlan> plan, const ModelTensors& model,
             c10::function_ref<void(Weight&, std::shared_ptr<ShardedWeight>)> keep);

  /// See `WeightStore::hide_placeholders`. These calls may nest.
  void hide_placeholders();
  void show_placeholders();

  /// Runs `backward`. If it `reduces`, it is collective and leaves only shards of gradients. Those
  /// are complete after `wait_after_backward` or the next collective.
  void run_backward(const std::function<void()>& backward, bool reduces);
  void wait_after_backward();
  /// For each gradient that backward has finished.
  void on_gradient(const ShardedWeight& weight);
  /// Collective. See `WeightStore::publish`.
  void publish(std::span<Weight* const> weights, std::string_view call, bool have_compared);

 private:
  /// Collective. The units that hold and gather one planned unit's shards.
  ShardedWeight::Keeping make_units(const UnitPlan& plan);
  void for_each_weight(c10::function_ref<void(ShardedWeight&)> visit);
  ShardExchange::Handlers make_handlers();
  /// Sizes the batches of gradients and the memory for messages, for a new model too.
  void size_messages(std::span<const UnitPlan> plan);

  Settings settings_;
  std::shared_ptr<Communicator> world_;
  std::shared_ptr<ShardGroup> group_;
  ShardReducer::Weights weights_;
  ShardReducer reducer_;
  int64_t batch_bytes_ = 0;
  int64_t weights_made_ = 0;
  int hidden_depth_ = 0;
  bool reduces_ = false;
};

}  // namespace accel::detail
