// Which rank gets which samples, and who reads them. Pure arithmetic.
//
// A *round* is one batch for each data rank. Together they are the batch of one process.
#pragma once

#include <cstdint>
#include <vector>

namespace accel::detail {

/// What happens to the data's last round when it is not full.
enum class Tail : std::uint8_t {
  Spread,  ///< Ranks get about as many samples each. One that gets none has an empty batch.
  Pad,     ///< The first ranks get full batches. One that gets none repeats their samples.
  Keep,    ///< The first ranks get full batches. One that gets none has no batch.
  Drop,
};

struct BatchPlan {
  int64_t ranks = 1;
  int64_t batch_size = 1;
  Tail tail = Tail::Spread;
  /// Makes `Spread` leave no rank with exactly one row, which LibTorch's BatchNorm would refuse.
  bool avoids_single_rows = false;

  [[nodiscard]] int64_t round_size() const { return ranks * batch_size; }
  /// Each rank's rows in a round of `samples`, which they take in order. Empty if there is no such
  /// round.
  [[nodiscard]] std::vector<int64_t> deal(int64_t samples) const;
  /// The batches that a rank gets from data of so many samples.
  [[nodiscard]] int64_t batches_of(int64_t rank, int64_t samples) const;
};

/// Which rank reads data for which. The data have one *part*, or if they are pre-sharded, one for
/// each data rank of the job that began the epoch.
struct ReadingPlan {
  /// For each rank, its data rank, and the rank that builds its batches.
  std::vector<int> data_rank_of{0};
  std::vector<int> reader_of{0};
  int data_ranks = 1;
  /// The parts that this rank reads, and the data ranks that it cuts them for. Empty if it reads
  /// none.
  std::vector<int64_t> parts{};
  std::vector<int> served{};
  /// Every rank cuts the same rounds, so none needs to be told of them.
  bool is_local = true;
};

/// With `sends`, only the first of the ranks that share a part reads it.
ReadingPlan plan_readers(std::vector<int> data_rank_of, int rank, int64_t parts, bool sends);

}  // namespace accel::detail
