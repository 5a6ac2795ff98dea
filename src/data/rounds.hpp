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
  /// For each data rank that the cutter serves. They take the round's samples in order.
  std::vector<int64_t> rows;
  MakeBatch make;
  /// Where the cutter's parts stand once the program has had this round.
  std::vector<Cursor> reached{};
};

/// Yields the rest of a sweep. One thread at a time may use it.
class Cutter {
 public:
  virtual ~Cutter() = default;

  /// Nothing at the end. What a stream or sampler throws comes out of the last round's `make`.
  virtual std::optional<Round> next() = 0;
  /// Adds to a round's `reached` what only a checkpoint needs.
  virtual void complete(std::vector<Cursor>& /*cursors*/) const {}
  /// A rank's batches in the whole sweep, if only the cutter can count them now. Negative if there
  /// seems to be no end.
  virtual std::optional<int64_t> count_batches(int64_t /*rank*/) { return std::nullopt; }
};

struct CutterRequest {
  /// They must outlive the cutter and its rounds.
  const Source* source = nullptr;
  const DataLoaderOptions* options = nullptr;
  /// For the data ranks that are served.
  BatchPlan plan;
  /// It has a cursor for each part to read. Only a stream takes several.
  LoaderPosition start;
};

/// A dataset in its own order, or shuffled.
std::unique_ptr<Cutter> cut_in_order(CutterRequest request);

/// In the order of the sampler of rank 0 of `ranks`. `next` is collective among them.
std::unique_ptr<Cutter> cut_by_sampler(CutterRequest request, std::shared_ptr<Communicator> ranks);

/// Several parts take turns on the one stream object.
std::unique_ptr<Cutter> cut_stream(CutterRequest request);

/// For the dataset's samples at `indices`, the first of which has `place` in the sweep's order.
MakeBatch read_indices(const CutterRequest& request, int64_t place, std::vector<size_t> indices);

/// Call it inside a `catch`. The round's `make` throws that exception.
Round failed_round(const BatchPlan& plan);

/// Call it inside a `catch`. The one round fails as `fail_to_read(what)` does, so that all ranks
/// learn of it.
std::unique_ptr<Cutter> cut_to_failure(const BatchPlan& plan, std::string_view what);

/// Call it inside a `catch`. Throws an `Error` that starts with `what`, and holds that exception.
[[noreturn]] void fail_to_read(std::string_view what);

/// Unset for a sampler whose order a loader can draw again more cheaply than store.
std::optional<Stateful> state_of_sampler(torch::data::samplers::Sampler<>& sampler);

/// Whether the sampler picks one rank's samples by itself.
bool divides_among_ranks(const torch::data::samplers::Sampler<>& sampler);

}  // namespace accel::detail
