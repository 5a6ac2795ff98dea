// Which rank gets which samples. Pure arithmetic on places in an epoch's order.
#pragma once

#include <cstdint>
#include <vector>

namespace accel::detail {

/// One rank's batch: `rows` consecutive places from `first`. Places past the epoch's end wrap
/// around to its start, and are padding; the first `real` rows are not.
struct Share {
  int64_t first = 0;
  int64_t rows = 0;
  int64_t real = 0;

  bool operator==(const Share&) const = default;
};

/// What happens to an epoch's last round when it is not full.
enum class Tail : std::uint8_t { Pad, Drop, Keep };

/// Cuts an epoch into batches and deals them out in turn: batch k goes to rank k mod `ranks`. A
/// round is one batch for each rank.
struct BatchPlan {
  int64_t samples = 0;
  int64_t ranks = 1;
  int64_t batch_size = 1;
  Tail tail = Tail::Pad;
  /// The place at which the pass starts.
  int64_t start = 0;
  /// Where each batch ends, if a sampler made batches of several sizes. Padding then repeats whole
  /// batches.
  std::vector<int64_t> batch_ends{};

  [[nodiscard]] int64_t rounds() const;
  /// Rounds past the last one hold only padding, or with a tail other than `Pad`, nothing.
  [[nodiscard]] Share share(int64_t round, int64_t rank) const;
  [[nodiscard]] int64_t batches_of(int64_t rank) const;
  /// The place that the pass has reached after `rounds` rounds.
  [[nodiscard]] int64_t place_after(int64_t rounds) const;
};

}  // namespace accel::detail
