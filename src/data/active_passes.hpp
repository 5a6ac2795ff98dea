#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "base/report.hpp"
#include "data/pass.hpp"

namespace accel::detail {

/// Tracks the current batch of every prepared loader. Gradient weighting, BatchNorm and metrics
/// learn from it how many samples each rank has.
class ActivePasses {
 public:
  /// False while ranks take batches independently, as inside `join_uneven_inputs`.
  std::function<bool()> are_ranks_in_step = [] { return true; };
  /// Some prepared model has a BatchNorm layer.
  bool has_batch_norm = false;

  /// Returns the loader's number, counted from 1.
  int64_t add_loader(std::weak_ptr<Loader> loader);
  [[nodiscard]] std::vector<std::shared_ptr<Loader>> loaders() const;

  /// The pass that the program trains on, or null: the innermost loop, or without one, the loader
  /// that it has drawn the most batches from. An evaluation loop hides the training loop only while
  /// it runs.
  [[nodiscard]] std::shared_ptr<Pass> training_pass() const;
  [[nodiscard]] BatchInHand batch_in_hand() const;
  /// `batch_in_hand` at the start of a micro-batch, which may come before the program dereferences
  /// its iterator.
  BatchInHand begin_micro_batch();
  /// `batch_in_hand` for a backward call. Marks the current batches as trained on.
  BatchInHand train_on_batch();
  [[nodiscard]] int64_t backward_calls() const { return backward_calls_; }

  /// The batch that a metric most likely describes: the one taken last, or null if a loop has ended
  /// since.
  [[nodiscard]] const HeldBatch* newest_batch() const;
  /// Whether some batch in hand has more rows on one rank than on another.
  [[nodiscard]] bool has_uneven_batch() const;
  /// The tallies of the open passes and of the last few that have ended, the newest first.
  [[nodiscard]] std::vector<const Tally*> tallies() const;
  /// For when the program splits data by other means, whose results must not be reordered.
  void forget_tallies() { tallies_.clear(); }

  /// Throws if some ranks may leave the loop before others, so that a collective in it could hang.
  void require_all_ranks(std::string_view operation) const;
  /// Makes each open pass resume from its position if the program breaks out of it.
  void keep_places() const;

  // The rest is for `Pass`. The clock counts the batches that the program has taken.
  void add(const std::shared_ptr<Pass>& pass);
  [[nodiscard]] int64_t clock() const { return clock_; }
  int64_t tick() { return ++clock_; }
  void note_step_of(const Pass& loop) const;
  void note_end(Tally tally);

 private:
  /// The passes that have a current batch, the oldest first.
  [[nodiscard]] std::vector<std::shared_ptr<Pass>> holding() const;

  std::vector<std::weak_ptr<Loader>> loaders_;
  int64_t loader_count_ = 0;
  std::vector<std::weak_ptr<Pass>> passes_;
  std::deque<Tally> tallies_;
  int64_t clock_ = 0;
  int64_t last_end_at_ = 0;
  int64_t backward_calls_ = 0;
  OneTimeWarning about_two_loaders_;
};

}  // namespace accel::detail
