// Where a loader stands in its data.
//
// A *sweep* goes through the data once. It is an epoch, unless `steps_per_epoch` cuts epochs.
#pragma once

#include <accel/detail/stateful.hpp>

#include <optional>
#include <string>
#include <vector>

namespace accel::detail {

/// How far one part of the data has been read. A state is a dict, or None if there is none.
struct Cursor {
  int64_t part = 0;
  /// The samples of this sweep that the program has had.
  int64_t place = 0;
  bool is_done = false;

  /// The state of the stream or sampler before this sweep's `reset`.
  c10::IValue first_state{};
  /// Its state when it had yielded `state_place` samples.
  c10::IValue state{};
  int64_t state_place = 0;
  /// The batches that a sampler has yielded beyond `place`, and the size that it was asked for.
  std::vector<std::vector<size_t>> drawn{};
  int64_t drawn_size = 0;
  /// The sampler's batches to skip after `place`.
  int64_t batches_to_skip = 0;
};

struct LoaderPosition {
  /// Seeds the order of the samples, and `get(index, generator)`.
  uint64_t seed = 0;
  /// Seeds streams, and what a dataset draws from the global generator. Set by `prepare`.
  std::optional<uint64_t> draw_seed{};
  int64_t epoch = 0;
  int64_t sweep = 0;
  /// How often this sweep was left early and begun again.
  int64_t restarts = 0;
  /// The rounds of this epoch that the program has had.
  int64_t steps = 0;
  /// The program has had the sweep's last batch, but its pass has not ended.
  bool is_at_end = false;
  /// The size of this rank's data, or negative if it is unknown.
  int64_t samples = -1;
  int64_t parts = 1;
  /// A part without a cursor is at its start.
  std::vector<Cursor> cursors{};

  [[nodiscard]] bool has_begun() const;

  [[nodiscard]] uint64_t order_seed(int64_t part) const;
  [[nodiscard]] uint64_t generator_seed(int64_t part) const;
  [[nodiscard]] std::optional<uint64_t> sample_seed(int64_t part) const;
  /// For a stream's `reset`. It is the same for all parts.
  [[nodiscard]] uint64_t reset_seed() const;
};

/// Serialises a position for other ranks of the same job. This is no storage format.
std::string encode_position(const LoaderPosition& position);
LoaderPosition decode_position(std::string_view bytes);

/// A deep copy of the object's state, or None if it saves nothing.
c10::IValue copy_state_of(const Stateful& object);
/// Loads a result of `copy_state_of`, unless that is None.
void restore_state(const Stateful& object, const c10::IValue& state);

}  // namespace accel::detail
