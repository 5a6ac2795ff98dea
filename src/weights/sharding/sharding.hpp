#pragma once

#include <map>
#include <memory>
#include <span>
#include <vector>

#include "config/settings.hpp"
#include "parallel/unit_planner.hpp"
#include "state/job.hpp"
#include "weights/sharding/shard_group.hpp"
#include "weights/sharding/sharded_weight.hpp"

namespace accel::detail {

/// A model's weights that are to be sharded, by unit.
struct ShardPlan {
  struct PlannedWeights {
    std::vector<at::Tensor> weights;
    std::vector<size_t> enclosing;
  };
  std::vector<PlannedWeights> units;
};

/// Leaves out weights for which `is_taken` holds, and those that cannot be sharded: empty ones,
/// those with gaps in memory, and distinct ones over the same memory.
ShardPlan plan_shards(UnitPlanner& planner, const ModelTensors& model,
                      const std::function<bool(const at::Tensor&)>& is_taken);

/// The mesh's shard axis. It turns whole gradients into shards of their mean over that axis, and
/// updated shards back into weights. The ZeRO stage only sets how long the whole ones live.
class Sharding {
 public:
  struct Settings {
    int stage = 0;
    c10::Device shard_device = c10::kCPU;
    /// What float32 matrices are gathered or kept in for autocast.
    std::optional<at::ScalarType> low_precision{};
    AmpLevel amp_level = AmpLevel::O1;
    bool overlap = false;
    /// Whole gradients are reduced once there are this many bytes of them.
    int64_t bucket_bytes = 0;
    Gatherer::Settings prefetch{};
  };

  /// Collective.
  Sharding(const Job& job, c10::Device device, const Settings& settings);
  Sharding(const Sharding&) = delete;
  Sharding& operator=(const Sharding&) = delete;
  ~Sharding();

  [[nodiscard]] int stage() const { return settings_.stage; }
  [[nodiscard]] ShardGroup& group() const { return *group_; }

  /// Collective. Moves the planned parameters of `replica` into its `shards`, with rank 0's values.
  /// It takes them one at a time, so a model that was never allocated is never whole.
  void shard(Replica& replica, const ModelTensors& model, const ShardPlan& plan);

  /// Around every call that reads or makes gradients. They may nest.
  void hide_placeholders();
  void show_placeholders();

  /// Runs `backward`. If it `reduces`, no whole gradient is left afterwards, and it is collective.
  void run_backward(const std::function<void()>& backward, bool reduces);

  /// Collective. Makes the weights follow these parameters' shards.
  void publish(std::span<Parameter* const> parameters, std::string_view call);

 private:
  /// Collective. The unit that holds the shards of these weights, or null for none.
  std::shared_ptr<Unit> make_home(std::span<const at::Tensor> weights);
  void for_each_weight(c10::function_ref<void(ShardedWeight&)> visit);
  void on_gradient(const ShardedWeight& weight);
  void reduce_pending();
  void serve_reduction(std::span<const int64_t> ids);

  Settings settings_;
  std::shared_ptr<Communicator> world_;
  std::shared_ptr<ShardGroup> group_;
  std::map<int64_t, std::weak_ptr<ShardedWeight>> weights_;
  int64_t weights_made_ = 0;
  int hidden_depth_ = 0;
  bool reduces_ = false;
  std::vector<int64_t> pending_;
  int64_t pending_bytes_ = 0;
  /// Lets hooks on weights that outlive this object find out.
  std::shared_ptr<Sharding*> self_ = std::make_shared<Sharding*>(this);
};

}  // namespace accel::detail
