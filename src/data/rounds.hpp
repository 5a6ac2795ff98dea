// Cutting a dataset or a stream into rounds, without building their batches yet.
#pragma once

#include <accel/detail/source.hpp>

#include <functional>
#include <optional>
#include <vector>

#include "base/integers.hpp"
#include "data/batch_plan.hpp"

namespace accel::detail {

struct Round {
  std::vector<Share> shares;  ///< By rank.
  /// Makes the batches of the ranks that were asked for, null where one has no rows. Any thread may
  /// call it.
  std::function<std::vector<Erased>()> build;
};

/// Yields a pass's rounds in order, and then nothing. One thread at a time may call it.
using Rounds = std::function<std::optional<Round>()>;

struct RoundRequest {
  const Source* source = nullptr;
  /// For a stream, `samples` is not known and is ignored.
  BatchPlan plan;
  /// The ranks whose batches are built.
  Range builds;
  /// Goes on after the last round with rounds of padding, for as long as another rank has data.
  bool endless = false;
};

/// `order` maps places to the dataset's indices; if it is empty they are equal.
Rounds indexed_rounds(RoundRequest request, std::vector<size_t> order, uint64_t sample_seed);

/// Reads the whole stream, one round at a time.
Rounds stream_rounds(RoundRequest request);

/// A seed that is unrelated to both arguments.
uint64_t mix_seed(uint64_t seed, uint64_t number);

}  // namespace accel::detail
