#pragma once

#include <accel/detail/model_tensors.hpp>

#include <c10/util/ScopeExit.h>

#include <atomic>
#include <memory>
#include <span>
#include <vector>

#include "comm/communicator.hpp"
#include "config/settings.hpp"
#include "parallel/data/buffers.hpp"
#include "parallel/data/gradient_reducer.hpp"
#include "parallel/model_parallel.hpp"
#include "state/job.hpp"
#include "weights/sharding/sharding.hpp"
#include "weights/weight.hpp"

namespace accel::detail {

/// When accel learns of a tensor.
enum class Arrival : std::uint8_t {
  /// It gets rank 0's values, and is sharded or kept in low precision as the settings say.
  BeforeForward,
  /// A graph may have used it, so it stays as it is, and must already be equal on all ranks.
  AfterForward,
};

/// The data-parallel engine: the tensors that ranks hold whole or in shards, and what happens to
/// their gradients. A replica is registered for as long as someone holds it.
class DataParallel {
 public:
  /// Collective.
  DataParallel(const Job& job, const Settings& settings);
  DataParallel(const DataParallel&) = delete;
  DataParallel& operator=(const DataParallel&) = delete;
  /// Lets go of all weights, so that a handle that lives on cannot touch them later.
  ~DataParallel();

  /// Collective. Check that all ranks hold the same tensors, and give those that are not registered
  /// yet rank 0's values, on the device. A model's are then sharded or lowered as the settings say.
  std::shared_ptr<Replica> add_model(const ModelTensors& model);
  std::shared_ptr<Replica> add_optimizer(const NamedTensors& weights, Arrival arrival);
  /// Takes each model as it now is. Collective if one has gained tensors.
  void follow_models(Arrival arrival);

  [[nodiscard]] std::vector<Parameter*> parameters();
  /// The registered ones among the program's tensors, each once.
  [[nodiscard]] std::vector<Parameter*> parameters_of(std::span<const at::Tensor> weights);

  /// Must be alive around every call below that concerns gradients.
  [[nodiscard]] auto hide_placeholders() {
    if (sharding_) sharding_->hide_placeholders();
    return c10::make_scope_exit([this] {
      if (sharding_) sharding_->show_placeholders();
    });
  }

  /// Runs a `backward` that closes no window. Collective if `mixes_early()` and it `may_send`.
  void accumulate_gradients(const std::function<void()>& backward, bool may_send);
  /// Whether ranks add up each other's gradients before a window closes.
  [[nodiscard]] bool mixes_early() const { return sharding_ && sharding_->stage() >= 2; }
  /// Collective. Runs `backward`, then averages all gradients across `gradient_ranks()`.
  void reduce_gradients(const std::function<void()>& backward, double loss_scale);
  /// Collective. Drops every gradient, and whatever a failed step left under way.
  void drop_gradients();

  /// Collective. Makes the program's tensors follow the shards that a step has updated.
  void publish(std::span<const at::Tensor> weights);
  /// Collective. Does nothing with `broadcast_buffers` off.
  void average_buffers();
  void set_buffer_sources(const BufferSources& sources) { buffer_sources_ = sources; }

  /// While this is set each rank keeps its own gradients, so the replicas drift apart.
  void set_local(bool local) { is_local_ = local; }
  [[nodiscard]] bool is_local() const { return is_local_; }
  /// Collective. Brings the trainable ones among these back together.
  void average_weights(const std::vector<Parameter*>& parameters);

  /// Whether backward or the program has made a gradient since the last reduction.
  [[nodiscard]] bool has_local_gradients();
  /// Makes the next reduction take every gradient, since the program may have written to them.
  void distrust_gradients();

  void scale_gradients(double factor);
  /// Throws if the program has changed a gradient that a plain `loss.backward()` made.
  void settle_plain_gradients();
  /// Throws if the program is looking at whole weights.
  void require_none_summoned(std::string_view call);

  /// Collective. Runs `work`, in which each stage adds its own part to a tied weight's gradient.
  void add_stage_gradients(const std::function<void()>& work);

  [[nodiscard]] const Job& job() const { return job_; }
  [[nodiscard]] Communicator& world() const { return *job_.world; }
  /// Null if no model is divided along the pipeline or tensor axis.
  [[nodiscard]] ModelParallel* model_parallel() const { return model_parallel_.get(); }
  /// Null without that, or for a tensor of no model.
  [[nodiscard]] std::shared_ptr<const Placement> placement_of(const at::Tensor& weight) const {
    return model_parallel_ ? model_parallel_->placement_of(weight) : nullptr;
  }
  /// Throws if there is that.
  void require_undivided(std::string_view call) const;

  /// Those that hold the same stages and slices.
  [[nodiscard]] Communicator& ranks() const { return *ranks_; }
  /// Those whose gradients are averaged at present.
  [[nodiscard]] Communicator& gradient_ranks() const { return is_local_ ? *alone_ : *ranks_; }
  [[nodiscard]] c10::Device device() const { return device_; }
  [[nodiscard]] GradientReducer& reducer() const { return *reducer_; }
  /// Null if no weight is kept as a shard.
  [[nodiscard]] Sharding* sharding() const { return sharding_.get(); }

 private:
  Replicas replicas();
  void average_over_data(const std::function<void()>& backward, double loss_scale);
  std::shared_ptr<Replica> add(std::string_view call, const NamedTensors& weights,
                               const ModelTensors* model, Arrival arrival);
  void extend(const std::shared_ptr<Replica>& replica, ModelTensors model, Arrival arrival);
  void inspect(Parameter& parameter);
  void run_own(const std::function<void()>& backward, bool reduces);
  /// Takes a model's weights away from optimizers that were prepared before it.
  Replicas release_from_optimizers(const ModelTensors& model);

  Job job_;
  std::shared_ptr<Communicator> ranks_;
  std::unique_ptr<ModelParallel> model_parallel_;
  std::shared_ptr<Communicator> alone_ = make_single_communicator();
  bool is_local_ = false;
  bool shares_buffers_;
  BufferSources buffer_sources_;
  bool is_in_own_backward_ = false;
  std::atomic<bool> has_plain_gradients_ = false;
  c10::Device device_;
  bool inspects_gradients_;
  bool keeps_masters_ = false;
  /// What a forward sees of weights that are not sharded.
  std::optional<at::ScalarType> low_precision_;
  std::unique_ptr<GradientReducer> reducer_;
  /// Set under every sharding strategy, so that one process finds the same mistakes as many.
  std::optional<UnitPlanner> planner_;
  std::unique_ptr<Sharding> sharding_;
  /// Averages shards' gradients along the replicate axis. Null unless both axes have several ranks.
  std::unique_ptr<GradientReducer> shard_reducer_;
  std::vector<std::weak_ptr<Replica>> replicas_;
};

}  // namespace accel::detail
