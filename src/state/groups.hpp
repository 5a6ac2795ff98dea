#pragma once

#include <memory>

#include "comm/communicator.hpp"

namespace accel::detail {

/// This rank's process groups, by their role. A group that spans the job is the job's `world`
/// itself, because mismatched calls are found at once only on one communicator.
struct Groups {
  /// The data-parallel ranks, which split each global batch.
  std::shared_ptr<Communicator> batch{};
  /// The ranks that hold the same slices and stages, and average their gradients.
  std::shared_ptr<Communicator> gradient{};
  /// The ranks that pool BatchNorm's statistics.
  std::shared_ptr<Communicator> statistics{};

  /// The ranks that run one copy of the model on one batch: by pipeline, context and tensor rank.
  std::shared_ptr<Communicator> model{};
  std::shared_ptr<Communicator> pipeline{};
  std::shared_ptr<Communicator> tensor{};
  /// The ranks that divide each sequence. They hold the same weights.
  std::shared_ptr<Communicator> context{};

  /// The ranks that hold a weight's other shards, and those that hold copies of this rank's. Both
  /// are null unless weights are sharded or offloaded.
  std::shared_ptr<Communicator> shard{};
  std::shared_ptr<Communicator> replicate{};
};

}  // namespace accel::detail
