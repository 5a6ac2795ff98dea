#pragma once

#include <chrono>
#include <cstdint>
#include <optional>

namespace accel {

/// How CPU ranks exchange tensors.
enum class Transport : std::uint8_t {
  Auto,  ///< Shared memory within a host where it can be had, and MPI for the rest.
  Mpi,   ///< MPI alone.
};

/// Settings of an `Accelerator`, which must be the same on all ranks. A field that is set wins over
/// the launcher's flags and config file; one left unset takes their value, or else the default.
struct Options {
  /// Micro-batches per update. Default 1.
  std::optional<int64_t> gradient_accumulation_steps{};
  /// Each optimizer's step first clips its gradients to this total norm. Default 0, which is off.
  std::optional<double> gradient_clipping{};
  /// Whether a loader's last batch closes the accumulation window. Default true.
  std::optional<bool> sync_with_dataloader{};
  /// Whether rank 0's buffers replace the others' whenever a window closes. Default true.
  std::optional<bool> broadcast_buffers{};
  /// The most gradient data in one reduction, in MiB. Default 25.
  std::optional<double> bucket_cap_mb{};
  /// Whether reductions run during backward. By default they do if the job spans several hosts.
  std::optional<bool> overlap_communication{};
  /// Default `Transport::Auto`.
  std::optional<Transport> transport{};
  /// How long a rank waits for the others before it throws. Default 30 minutes.
  std::optional<std::chrono::duration<double>> timeout{};
};

}  // namespace accel
