#pragma once

#include <accel/options.hpp>

#include <c10/core/Device.h>

#include <array>
#include <cstdint>
#include <string>

namespace accel {

/// What kind of job this is, under Accelerate's names. `FSDP` stands for every kind of sharding.
enum class DistributedType : std::uint8_t { NO, MULTI_CPU, FSDP, MULTI_GPU };

/// The directions in which work is divided, from the outermost to the innermost.
enum class Axis : std::uint8_t { Pipeline, Replicate, Shard, Tensor };

class Mesh;
namespace detail {
/// `sizes` is in the order of `Axis`. Throws unless they multiply to `ranks`.
Mesh make_mesh(std::array<int, 4> sizes, int rank, int ranks);
}  // namespace detail

/// The ranks as a grid, and one rank's place in it. Neighbours on an inner axis have adjacent
/// ranks.
class Mesh {
 public:
  [[nodiscard]] int size(Axis axis) const;
  [[nodiscard]] int coordinate(Axis axis) const;

  /// Ranks that differ on the replicate or shard axis read different data.
  [[nodiscard]] int data_size() const;
  [[nodiscard]] int data_rank() const;

 private:
  friend Mesh detail::make_mesh(std::array<int, 4> sizes, int rank, int ranks);
  Mesh(std::array<int, 4> sizes, int rank, int ranks);

  std::array<int, 4> sizes_;
  int rank_;
};

/// Where this process stands in the job.
struct AcceleratorState {
  DistributedType distributed_type = DistributedType::NO;
  c10::Device device = c10::kCPU;
  int num_processes = 1;
  int process_index = 0;
  int local_process_index = 0;  ///< Among the ranks of this host.
  Mesh mesh = detail::make_mesh({1, 1, 1, 1}, 0, 1);
  std::string backend;  ///< The transport in use, for people to read.
  PrecisionType mixed_precision = PrecisionType::NO;
};

struct SeedOptions {
  /// Adds the data rank to the seed, so that ranks draw different numbers everywhere, and not only
  /// in a prepared model's call or a prepared loader's loop. Needs an `Accelerator`.
  bool device_specific = false;
  /// Also makes LibTorch refuse operations that have no deterministic implementation.
  bool deterministic = false;
};

/// Seeds LibTorch's generators. Loaders prepared afterwards shuffle with this seed by default.
void set_seed(uint64_t seed, SeedOptions options = {});

}  // namespace accel
