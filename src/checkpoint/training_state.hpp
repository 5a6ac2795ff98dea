#pragma once

#include <accel/detail/stateful.hpp>

#include "data/loader.hpp"
#include "state/job.hpp"
#include "training/managed_optimizer.hpp"
#include "training/managed_scheduler.hpp"

namespace accel::detail {

/// How far the trackers have got.
struct RunPosition {
  /// Empty before the first record.
  std::string name{};
  std::optional<int64_t> last_step{};
};

/// All that a checkpoint covers, each kind in the order in which it was prepared or registered.
struct TrainingState {
  const Job* job = nullptr;
  Parallelism* parallel = nullptr;
  TrainingStep* step = nullptr;
  std::vector<ModelTensors> models{};
  std::vector<std::shared_ptr<ManagedOptimizer>> optimizers{};
  std::vector<std::shared_ptr<ManagedScheduler>> schedulers{};
  std::vector<std::shared_ptr<Loader>> loaders{};
  std::vector<Stateful> objects{};
  std::function<RunPosition()> run{};
  std::function<void(const RunPosition&)> move_run{};

  /// What ranks must agree on before they save or load.
  [[nodiscard]] std::string summary() const {
    return fmt::format("{} models, {} optimizers, {} schedulers, {} loaders, {} registered objects",
                       models.size(), optimizers.size(), schedulers.size(), loaders.size(),
                       objects.size());
  }

  /// Describes the mesh for an optimizer that saves its own partial state, which accel cannot
  /// reshard.
  [[nodiscard]] std::string shard_signature() const {
    const Mesh& mesh = job->state.mesh;
    std::string shards =
        fmt::format("sharded over {} of {} ranks", mesh.size(Axis::Shard), job->world->size());
    if (job->groups.model->size() == 1) return shards;
    if (mesh.size(Axis::Context) > 1)
      shards += fmt::format(", on {} ranks for each sequence", mesh.size(Axis::Context));
    return fmt::format("{}, with pp_size {} and tp_size {}", shards, mesh.size(Axis::Pipeline),
                       mesh.size(Axis::Tensor));
  }
};

/// The key in a rank's own file of a model's buffers.
inline std::string buffers_key(size_t model) { return fmt::format("buffers_{}", model); }
inline constexpr const char* compression_key = "power_sgd";

}  // namespace accel::detail
