#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "base/report.hpp"
#include "data/pass.hpp"

namespace accel::detail {

/// What the prepared loaders have handed to the program. Gradients, BatchNorm and metrics all learn
/// from here how many samples each rank has.
class ActivePasses {
 public:
  /// Whether the ranks are meant to take each batch together.
  std::function<bool()> are_ranks_in_step = [] { return true; };
  /// Some prepared model has a BatchNorm layer.
  bool has_batch_norm = false;

  /// Returns its number.
  int64_t add_loader(std::weak_ptr<Loader> loader);
  [[nodiscard]] std::vector<std::shared_ptr<Loader>> loaders() const;

  /// The pass that the program trains on, or null: the innermost loop, or without one, the loader
  /// that it has drawn the most batches from. An evaluation loop hides the training loop only while
  /// it runs.
  [[nodiscard]] std::shared_ptr<Pass> training_pass() const;
  [[nodiscard]] BatchInHand batch_in_hand() const;
  /// The same for a micro-batch that begins, perhaps before the program has looked at its batch.
  BatchInHand begin_micro_batch();
  /// The same for a backward call.
  BatchInHand train_on_batch();
  [[nodiscard]] int64_t backward_calls() const { return backward_calls_; }

  /// The batch that results are most likely of: the one taken last, unless a loop has ended since.
  /// May be null.
  [[nodiscard]] const HeldBatch* newest_batch() const;
  /// Whether some batch in hand has more rows on one rank than on another.
  [[nodiscard]] bool has_uneven_batch() const;
  /// Of the passes under way and the last few that have ended, the newest first.
  [[nodiscard]] std::vector<const Tally*> tallies() const;
  /// The program divides data by other means, whose results must keep their order.
  void forget_tallies() { tallies_.clear(); }

  /// Throws if some ranks may leave the loop before others, so that a collective in it could hang.
  void require_all_ranks(std::string_view operation) const;
  /// Makes each open pass keep its place if it is left.
  void keep_places() const;

  // For passes.
  void add(const std::shared_ptr<Pass>& pass);
  [[nodiscard]] int64_t clock() const { return clock_; }
  int64_t tick() { return ++clock_; }
  void note_step_of(const Pass& loop) const;
  void note_end(Tally tally);

 private:
  /// Those with a batch in hand, the oldest first.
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
