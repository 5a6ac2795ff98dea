#pragma once

#include <accel/data_loader.hpp>

#include <memory>

#include "comm/communicator.hpp"
#include "data/order.hpp"
#include "data/pass.hpp"
#include "data/upload.hpp"

namespace accel::detail {

/// What a prepared loader knows of the job.
struct LoaderContext {
  std::shared_ptr<Communicator> ranks = make_single_communicator();
  /// The ranks that divide one model, and so need the same batches.
  std::shared_ptr<Communicator> readers_alike = make_single_communicator();
  std::optional<Upload> upload{};
  std::shared_ptr<ActivePasses> passes{};
  /// Multiplies the loader's `batch_size`.
  int64_t joined_batches = 1;
};

/// Where a loader stands, on one rank.
struct LoaderPosition {
  uint64_t seed = 0;
  int64_t epoch = 0;
  /// The epoch's last batch has been handed out, but its pass has not ended.
  bool is_at_end = false;
  /// The samples handed out so far: those of all ranks, unless it is pre-sharded.
  int64_t place = 0;
  /// In the data. Negative if this rank does not know.
  int64_t samples = -1;
};

/// The state behind all copies of a `DataLoader`.
class Loader : public std::enable_shared_from_this<Loader> {
 public:
  /// Throws if the options contradict each other or the source.
  Loader(Source source, DataLoaderOptions options);

  /// Collective, unless the loader is already prepared in this context.
  void prepare(LoaderContext context);

  [[nodiscard]] int64_t epoch() const { return epoch_; }
  void set_epoch(int64_t epoch);
  [[nodiscard]] int64_t size() const;
  [[nodiscard]] int64_t real_rows() const;
  [[nodiscard]] int64_t batch_size_per_rank() const {
    return options_.batch_size / (options_.split_batches ? context_.ranks->size() : 1);
  }

  /// Makes the next pass, and only that one, start after this many of each rank's batches.
  void skip_first_batches(int64_t batches);

  [[nodiscard]] LoaderPosition position() const;
  /// Makes the pass under way go on from there, or else the next one.
  void move_to(const LoaderPosition& position);
  [[nodiscard]] bool is_pre_sharded() const;
  [[nodiscard]] bool splits_batches() const { return options_.split_batches; }

  /// Collective with a sampler, `dispatch_batches` or `pre_sharded`.
  std::shared_ptr<Pass> start_pass();

  // For the pass.
  Pass::Course open_course();
  void complete_epoch() { ++epoch_; }
  /// Moves the batch to the device, and counts it.
  void hand_out(const Erased& batch);
  [[nodiscard]] int64_t number() const { return number_; }
  [[nodiscard]] int64_t batches_handed_out() const { return batches_handed_out_; }

 private:
  [[nodiscard]] bool is_stream() const { return !source_.fetch; }
  [[nodiscard]] bool dispatches() const;
  [[nodiscard]] bool reads_data() const { return !dispatches() || context_.ranks->rank() == 0; }
  [[nodiscard]] uint64_t own_seed() const;
  [[nodiscard]] Order own_order() const;
  [[nodiscard]] BatchPlan plan_for(const Order& order) const;
  [[nodiscard]] std::optional<BatchPlan> whole_plan() const;
  void agree_on_size();
  /// Has whoever builds a batch also start its copy to the device.
  [[nodiscard]] Rounds with_uploads(Rounds rounds) const;
  [[nodiscard]] int64_t first_place(const BatchPlan& plan) const;

  Source source_;
  DataLoaderOptions options_;
  LoaderContext context_;
  uint64_t seed_;
  int64_t number_ = 0;
  int64_t batches_handed_out_ = 0;
  int64_t epoch_ = 0;
  // Where the next pass starts. At most one is set.
  int64_t batches_to_skip_ = 0;
  std::optional<LoaderPosition> loaded_;
  /// Where this rank cannot tell from its own dataset. Negative if the length is unknown.
  std::optional<int64_t> agreed_size_;
  std::weak_ptr<Pass> pass_;
};

}  // namespace accel::detail
