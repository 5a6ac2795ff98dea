#pragma once

#include <accel/detail/source.hpp>

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "data/batch_in_hand.hpp"
#include "data/tally.hpp"
#include "state/random_streams.hpp"
#include "torch_internals/empty_tensors.hpp"

namespace accel::detail {

class ActivePasses;
class Loader;

/// The last batch that the program took from a pass.
struct HeldBatch {
  BatchInHand facts;
  /// The samples of each data rank, or only this one's if each rank goes on alone.
  std::vector<int64_t> rows;
  /// Some ranks may have left the loop, so that a collective in it could hang.
  bool may_lack_ranks = false;
  /// When the batch was taken, on the clock of `ActivePasses`.
  int64_t taken_at = 0;
  bool was_trained_on = false;
};

/// The state behind an iterator over a loader.
///
/// A pass is a *loop* if the program first compares it with `end()`, as `for` does. A loop's batch
/// is current ("in hand") from that comparison to the next. Otherwise the program steps the
/// iterator by hand, and the current batch is the last one that it dereferenced.
class Pass {
 public:
  /// `earlier` is the loader's previous pass, or null. If that was no loop, its batch stays
  /// current.
  Pass(std::shared_ptr<Loader> loader, Pass* earlier);
  ~Pass();

  /// Gets the batch that the iterator points to, or completes the loader's epoch.
  void fetch();
  /// The iterator's `++`, `== end()` and `*`.
  void advance();
  [[nodiscard]] bool has_ended();
  [[nodiscard]] void* batch();

  /// Makes the iterator's batch the current one, if the pass is open. Returns `held()`.
  const HeldBatch* take_batch();
  /// Ends the pass early. `advance` throws from then on.
  void close();
  /// Makes the next pass go on from where this one is left.
  void keep_place() { keeps_place_ = true; }
  /// For a pass that has outlasted a step of an outer loop, and so is no inner loop.
  void treat_as_drawn_by_hand() { is_loop_ = false; }

  [[nodiscard]] const Loader& loader() const { return *loader_; }
  [[nodiscard]] bool is_open() const { return state_ == State::Open; }
  [[nodiscard]] bool is_loop() const { return is_loop_; }
  /// Null if no batch is in hand.
  [[nodiscard]] HeldBatch* held() { return held_ ? &*held_ : nullptr; }
  [[nodiscard]] const Tally& tally() const { return tally_; }

 private:
  enum class State : std::uint8_t { Open, Finished, Closed };

  void close_on_error(const std::function<void()>& work);
  void hold(HeldBatch held);
  void release_batch();

  std::shared_ptr<Loader> loader_;
  std::shared_ptr<ActivePasses> passes_;  // Null unless the loader is prepared.
  State state_ = State::Open;
  Erased batch_;
  bool is_taken_ = false;  // Whether `batch_` has become the current batch.
  int64_t begun_at_ = 0;
  bool is_used_ = false;
  bool is_loop_ = false;
  bool has_advanced_ = false;
  bool keeps_place_ = false;
  Tally tally_;

  std::optional<HeldBatch> held_;
  std::optional<RandomScope> random_scope_;
  std::optional<EmptyBatchMode> empty_batch_;
};

}  // namespace accel::detail
