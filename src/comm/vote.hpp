#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

namespace accel::detail {

// NOLINTNEXTLINE(*-enum-size): it fills `Vote` up, which travels as bytes.
enum class StepPart : std::uint16_t { Unknown, Forward, Backward, ReducingBackward };

/// What a rank says in an agreement. The ranks' votes combine into one of the same size, so an
/// agreement carries no more data in a larger job.
struct Vote {
  /// What a fingerprint combines into unless all ranks gave the same one.
  static constexpr int64_t differs = std::numeric_limits<int64_t>::min();

  // For the caller of `require_same`.
  int64_t fingerprint = 0;
  double sum = 0;
  double max = 0;
  uint32_t flags = 0;  ///< A bit is set if any rank has set it.
  /// What follows the agreement. It then also settles the order of that part's sharded transfers.
  StepPart next = StepPart::Unknown;

  // For `ShardExchange`: flags, and the fingerprint of the transfers that this rank expects.
  uint16_t shard_flags = 0;
  int64_t order = 0;

  /// The fingerprint of the call.
  int64_t operation = 0;

  void add(const Vote& other) {
    for (const auto field : {&Vote::fingerprint, &Vote::order, &Vote::operation}) {
      if (this->*field != other.*field) this->*field = differs;
    }
    sum += other.sum;
    max = std::max(max, other.max);
    flags |= other.flags;
    shard_flags |= other.shard_flags;
  }
};

}  // namespace accel::detail
