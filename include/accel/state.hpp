#pragma once

#include <accel/options.hpp>

#include <c10/core/Device.h>

#include <array>
#include <cstdint>
#include <string>

namespace accel {

/// What kind of job this is, under Accelerate's names. `FSDP` stands for every kind of sharding.
enum class DistributedType : std::uint8_t { NO, MULTI_CPU, FSDP, MULTI_GPU };

/// The axes of the `Mesh`. From the outermost to the innermost they are `Pipeline`, `Replicate`,
/// `Shard`, `Context` and `Tensor`. The size of `Context` is `cp_size` or `sp_size`.
enum class Axis : std::uint8_t { Pipeline, Replicate, Shard, Tensor, Context };

class Mesh;
namespace detail {
/// `sizes` is in the order of `Axis`. Throws unless they multiply to `ranks`.
Mesh make_mesh(std::array<int, 5> sizes, int rank, int ranks);
}  // namespace detail

/// The ranks as a grid, like PyTorch's `DeviceMesh`, and this rank's coordinates in it. Neighbours
/// on the innermost axis have consecutive ranks.
class Mesh {
 public:
  [[nodiscard]] int size(Axis axis) const;
  [[nodiscard]] int coordinate(Axis axis) const;

  /// The data-parallel size and rank, which span the replicate and shard axes. Ranks with different
  /// `data_rank()` read different data.
  [[nodiscard]] int data_size() const;
  [[nodiscard]] int data_rank() const;

 private:
  friend Mesh detail::make_mesh(std::array<int, 5> sizes, int rank, int ranks);
  Mesh(std::array<int, 5> sizes, int rank, int ranks);

  std::array<int, 5> sizes_;
  int rank_;
};

/// The job's layout, and this process's place in it.
struct AcceleratorState {
  DistributedType distributed_type = DistributedType::NO;
  c10::Device device = c10::kCPU;
  int num_processes = 1;
  int process_index = 0;
  int local_process_index = 0;  ///< The index among the ranks of this host.
  Mesh mesh = detail::make_mesh({1, 1, 1, 1, 1}, 0, 1);
  std::string backend;  ///< The transport in use, as text for display.
  PrecisionType mixed_precision = PrecisionType::NO;
};

struct SeedOptions {
  /// Adds `Mesh::data_rank()` to the seed, so that ranks draw different numbers everywhere. Without
  /// it they differ only in a prepared model's forward or a prepared loader's loop. Needs an
  /// `Accelerator`.
  bool device_specific = false;
  /// Also makes LibTorch refuse operations that have no deterministic implementation.
  bool deterministic = false;
};

/// Seeds LibTorch's generators. Loaders prepared afterwards shuffle with this seed by default.
void set_seed(uint64_t seed, SeedOptions options = {});

}  // namespace accel
