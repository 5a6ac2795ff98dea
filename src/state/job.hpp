#pragma once

#include <accel/state.hpp>

#include <memory>
#include <optional>

#include "base/environment.hpp"
#include "comm/communicator.hpp"
#include "config/settings.hpp"
#include "state/groups.hpp"

namespace accel::detail {

/// This process's place among the ranks, and its connection to them.
struct Job {
  AcceleratorState state;
  /// A number that is equal for the ranks of one host.
  int64_t host = 0;
  /// Where shards are kept: the device, or under offloading host memory.
  c10::Device shard_device = c10::kCPU;
  std::shared_ptr<Communicator> world;
  Groups groups;
};

/// Collective. A new group of the ranks that differ from this one only along `axes`. `world` has
/// all ranks of the job.
std::shared_ptr<Communicator> split_along(Communicator& world, const Mesh& mesh,
                                          std::initializer_list<Axis> axes);

/// Another rank's place in the mesh.
Mesh mesh_of(const Mesh& own, int rank);

/// Chooses the device and connects to the other ranks. Throws if there should be others and they
/// cannot be reached. A process on its own does not start MPI.
Job join_job(const Settings& settings, const Environment& environment,
             std::optional<int> lent_communicator);

}  // namespace accel::detail
