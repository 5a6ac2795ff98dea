// What follows from a loader's options, its source and the job. None of it changes while it runs.
#pragma once

#include <accel/data_loader.hpp>

#include <memory>

#include "comm/communicator.hpp"
#include "data/feed.hpp"

namespace accel::detail {

class ActivePasses;

/// What a prepared loader knows of the job.
struct LoaderContext {
  std::shared_ptr<Communicator> world = make_single_communicator();
  /// The tensor- and pipeline-parallel ranks of one replica, which need the same batches.
  std::shared_ptr<Communicator> model_ranks = make_single_communicator();
  /// The data-parallel rank of each rank of `world`.
  std::vector<int> data_rank_of{0};
  int data_ranks = 1;
  std::optional<Upload> upload{};
  std::shared_ptr<ActivePasses> passes{};
  /// Multiplies the loader's `batch_size`.
  int64_t joined_batches = 1;
};

class LoaderSetup {
 public:
  /// Throws if the options contradict each other or the source.
  LoaderSetup(Source source, DataLoaderOptions options);

  /// Collective. Throws if the ranks' loaders differ or do not fit the job.
  void join(LoaderContext context);
  /// Collective, after `join`. `start` is the position at the start of the current sweep.
  void agree_on_size(const LoaderPosition& start);

  [[nodiscard]] const Source& source() const { return source_; }
  [[nodiscard]] const DataLoaderOptions& options() const { return options_; }
  [[nodiscard]] const LoaderContext& context() const { return context_; }
  [[nodiscard]] int data_rank() const { return context_.data_rank_of[context_.world->rank()]; }
  [[nodiscard]] int64_t batch_size_per_rank() const;
  [[nodiscard]] bool is_stream() const { return !source_.fetch; }
  /// True for a stream without `reset`.
  [[nodiscard]] bool cannot_start_over() const { return is_stream() && !source_.restart; }
  [[nodiscard]] bool has_random_order() const;
  /// Whether ranks can have different numbers of batches in a pass.
  [[nodiscard]] bool may_end_unevenly() const;

  /// The number of parts in a sweep that begins in this job: see `ReadingPlan`.
  [[nodiscard]] int64_t parts() const { return options_.pre_sharded ? context_.data_ranks : 1; }
  /// Whether the loader can resume a sweep that began with another number of parts.
  [[nodiscard]] bool can_read_any_part() const;
  /// A cursor for each part that this rank reads.
  [[nodiscard]] std::vector<Cursor> own_cursors(const LoaderPosition& position) const;
  /// The stream or sampler, if this rank uses it and it can save itself.
  [[nodiscard]] std::optional<Stateful> own_state(const LoaderPosition& position) const;
  /// The size of this rank's data. Unset if it reads none, and negative if the size is unknown.
  [[nodiscard]] std::optional<int64_t> samples() const;

  /// This rank's batches in the sweep that begins at `start`, or -1 if that is not known. `feed` is
  /// that of the sweep under way, or null.
  [[nodiscard]] int64_t count_batches(const LoaderPosition& start, const Feed* feed) const;
  /// Moves a cursor from a sweep's start past this many rounds.
  void skip_rounds(Cursor& cursor, int64_t rounds) const;

  /// Collective with a sampler, a stream, `dispatch_batches` or `pre_sharded`.
  [[nodiscard]] std::unique_ptr<Feed> open(LoaderPosition start) const;

 private:
  [[nodiscard]] Tail tail() const;
  [[nodiscard]] bool dispatches() const;
  /// Each data rank reads its own data and ends on its own.
  [[nodiscard]] bool ranks_end_separately() const { return parts() > 1 && tail() == Tail::Keep; }
  [[nodiscard]] ReadingPlan readers(int64_t parts) const;
  [[nodiscard]] BatchPlan plan_for(int64_t ranks) const;
  [[nodiscard]] std::shared_ptr<Communicator> sampler_ranks() const;
  [[nodiscard]] std::vector<int64_t> count_for_served(LoaderPosition start, Cutter* cutter) const;
  void add_cutter(Feed::Setup& setup, LoaderPosition start) const;

  Source source_;
  DataLoaderOptions options_;
  LoaderContext context_;
  /// How many rounds are prefetched. With a sampler, all ranks use rank 0's number.
  int64_t depth_;
  /// The number of batches, where this rank cannot tell it from its own dataset.
  std::optional<int64_t> agreed_size_;
};

}  // namespace accel::detail
