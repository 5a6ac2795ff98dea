// Cutting a dataset or a stream into rounds, without building their batches yet.
#pragma once

#include <accel/data_loader.hpp>

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "comm/communicator.hpp"
#include "data/batch_plan.hpp"
#include "data/position.hpp"

namespace accel::detail {

/// Builds a batch from some of a round's samples, counted from 0. Any thread may call it.
using MakeBatch = std::function<Erased(std::span<const int64_t> rows)>;

struct Round {
  /// The rows of each data rank that the cutter serves. Ranks take the round's samples in order.
  std::vector<int64_t> rows;
  MakeBatch make;
  /// Where the cutter's parts stand once the program has had this round.
  std::vector<Cursor> reached{};
};

/// Cuts the rest of a sweep into rounds, like a `BatchSampler`. One thread at a time may use it.
class Cutter {
 public:
  virtual ~Cutter() = default;

  /// Returns nothing at the end. What a stream or sampler throws comes out of the last round's
  /// `make`.
  virtual std::optional<Round> next() = 0;
  /// Adds to a round's `reached` what only a checkpoint needs.
  virtual void complete(std::vector<Cursor>& /*cursors*/) const {}
  /// A rank's batches in the whole sweep, if only the cutter can count them now. Negative if there
  /// seems to be no end.
  virtual std::optional<int64_t> count_batches(int64_t /*rank*/) { return std::nullopt; }
};

struct CutterRequest {
  /// The source and options must outlive the cutter and its rounds.
  const Source* source = nullptr;
  const DataLoaderOptions* options = nullptr;
  /// Covers only the data ranks that this rank reads for.
  BatchPlan plan;
  /// Has a cursor for each part to read. Only a stream takes several.
  LoaderPosition start;
};

/// Cuts a dataset in its own order, or shuffled.
std::unique_ptr<Cutter> cut_in_order(CutterRequest request);

/// Cuts a dataset in the order of the first rank's sampler. `next` is collective among `ranks`.
std::unique_ptr<Cutter> cut_by_sampler(CutterRequest request, std::shared_ptr<Communicator> ranks);

/// Cuts a stream. Several parts take turns on the one stream object.
std::unique_ptr<Cutter> cut_stream(CutterRequest request);

/// Reads the dataset's samples at `indices`, the first of which has `place` in the sweep's order.
MakeBatch read_indices(const CutterRequest& request, int64_t place, std::vector<size_t> indices);

/// A round whose `make` throws `error`.
Round failed_round(const BatchPlan& plan, std::exception_ptr error);

/// Call it inside a `catch`. The one round fails as `fail_to_read(what)` does, so that all ranks
/// learn of it.
std::unique_ptr<Cutter> cut_to_failure(const BatchPlan& plan, std::string_view what);

/// Call it inside a `catch`. Throws an `Error` that starts with `what`, and holds that exception.
[[noreturn]] void fail_to_read(std::string_view what);

/// The message of any exception, without accel's label or LibTorch's backtrace.
std::string reason_of(const std::exception_ptr& error);

/// The sampler's save and load. Unset for `RandomSampler`, which is cheaper to redraw than to
/// store.
std::optional<Stateful> state_of_sampler(torch::data::samplers::Sampler<>& sampler);

}  // namespace accel::detail
