#pragma once

#include <memory>
#include <vector>

#include "comm/communicator.hpp"
#include "data/prefetcher.hpp"
#include "data/upload.hpp"

namespace accel::detail {

/// One rank's batch of a round.
struct Delivery {
  /// The batch is null after an error, or if this rank's pass ends a round early.
  BuiltBatch own{};
  /// The samples of each data rank.
  std::vector<int64_t> rows{};
  std::exception_ptr error{};
};

/// Delivers one sweep's batches to the ranks, whichever rank reads them. It looks one round ahead,
/// to know which is the last. The constructor and `take` are collective unless `readers.is_local`.
class Feed {
 public:
  struct Setup {
    const Source* source = nullptr;
    std::shared_ptr<Communicator> ranks;
    ReadingPlan readers;
    BatchPlan plan;
    Prefetcher::Options prefetching{};
    std::optional<Upload> upload{};
    /// Null on a rank that reads nothing.
    std::unique_ptr<Cutter> cutter{};
    std::vector<Cursor> start{};
    /// A sample from which to make an empty batch, if the cutter has no round at all.
    std::optional<Round> spare{};
    /// The parts are those of a job with another number of ranks, so readers have unequal amounts.
    bool shares_parts = false;
    /// A batch of one sample gets it twice, since BatchNorm refuses one row in training.
    bool doubles_single_rows = false;
  };

  explicit Feed(Setup setup);

  [[nodiscard]] bool has_round() const { return !upcoming_.empty(); }
  /// Whether the next round has a batch for this rank.
  [[nodiscard]] bool has_own_batch() const;
  Delivery take();
  /// Counts the round that was taken last as consumed by the program.
  void commit() { reached_ = taken_; }
  /// The positions in this rank's parts, as of the last `commit`.
  [[nodiscard]] std::vector<Cursor> cursors() const;
  void pause();

  [[nodiscard]] Communicator& ranks() const { return *setup_.ranks; }
  [[nodiscard]] int data_rank() const { return setup_.readers.data_rank_of[ranks().rank()]; }
  /// Null on a rank that reads nothing.
  [[nodiscard]] Cutter* cutter() const { return setup_.cutter.get(); }

 private:
  void look_ahead();
  [[nodiscard]] std::vector<BuiltBatch> build(const Round& round, bool has_samples) const;
  [[nodiscard]] BuiltBatch make_filler(const Round& round) const;
  [[nodiscard]] size_t slot_of(int rank) const;
  [[nodiscard]] bool gets_batch_from_reader(int rank) const;
  std::vector<BuiltBatch> take_own_round(Delivery& delivery);
  void send(const BuiltBatch& built, int rank, Delivery& delivery) const;
  void receive(int rank, Delivery& delivery) const;
  void send_fillers(Delivery& delivery) const;

  Setup setup_;
  /// The other ranks whose batches this one builds.
  std::vector<int> receivers_;
  /// Each data rank's rows in the next round, or `no_sample`. Empty at the end.
  std::vector<int64_t> upcoming_;
  bool has_own_round_ = false;
  std::optional<Round> last_round_;
  std::vector<Cursor> taken_;
  std::vector<Cursor> reached_;
  std::optional<Prefetcher> prefetcher_;  // Last, since its workers use the rest.
};

}  // namespace accel::detail
