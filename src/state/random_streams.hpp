// Switches LibTorch's global generators between two kinds of random numbers.
//
// The *shared* stream is what `set_seed` seeds, and is equal on all ranks. A rank's *own* stream is
// computed from the shared one and a count of earlier own streams, which is kept in the upper half
// of the shared generator's seed field. So to save, restore or seed the global generator covers
// both, and drawing from an own stream changes no number of the shared one.
#pragma once

#include <accel/state.hpp>

#include <cstdint>
#include <optional>

#include "torch_internals/generators.hpp"

namespace accel::detail {

/// Enables `RandomScope`s until `stop_random_streams`. They do nothing in a job without data or
/// pipeline parallelism, whose ranks all need the same numbers.
void start_random_streams(const Mesh& mesh, c10::Device device);
void stop_random_streams();

/// The part of the last `torch::manual_seed` that the CPU's generator uses: its lower 32 bits.
uint64_t shared_seed();

/// Whether the generators hold an own stream at present.
bool draws_own_numbers();

/// Whether two results of the CPU generator's `get_state` give the same shared numbers.
bool share_one_stream(const at::Tensor& state, const at::Tensor& other);

/// The newest scope that is alive chooses the stream. Scopes may end in any order.
class RandomScope {
 public:
  enum class Kind : std::uint8_t {
    Shared,
    /// Own numbers for each data-parallel rank. The model-parallel ranks of a replica agree.
    Batch,
    /// Like `Batch`, but does nothing inside another scope.
    Call,
    /// Own numbers for each pipeline stage too.
    Stage,
  };

  explicit RandomScope(Kind kind);
  RandomScope(const RandomScope&) = delete;
  RandomScope& operator=(const RandomScope&) = delete;
  ~RandomScope();

  /// Moves on to the next own stream, which is where a job resumed from here would start.
  static void renew();

 private:
  bool is_open_ = false;
};

/// The states of the CPU's global generator, and of the GPU's if the rank has one.
struct GlobalGenerators {
  CpuGeneratorState cpu;
  std::optional<GeneratorState> gpu;

  void install() const {
    cpu.install();
    if (gpu) gpu->restore();
  }
};

/// While alive the generators hold the shared stream, as a checkpoint needs it. Afterwards the own
/// stream goes on where it was.
class SharedStreamView {
 public:
  SharedStreamView();
  SharedStreamView(const SharedStreamView&) = delete;
  SharedStreamView& operator=(const SharedStreamView&) = delete;
  ~SharedStreamView();

 private:
  std::optional<GlobalGenerators> own_;
};

}  // namespace accel::detail
