#pragma once

#include <memory>

#include "data/loader_setup.hpp"
#include "data/pass.hpp"

namespace accel::detail {

/// The state behind all copies of a `DataLoader`: its position, and the feed that reads from there.
class Loader : public std::enable_shared_from_this<Loader> {
 public:
  /// Throws if the options contradict each other or the source.
  Loader(Source source, DataLoaderOptions options);

  /// Collective, unless the loader is already prepared in this context. `updates` counts the
  /// optimizer steps so far.
  void prepare(LoaderContext context, int64_t updates);

  [[nodiscard]] const LoaderSetup& setup() const { return setup_; }
  [[nodiscard]] int64_t epoch() const { return position_.epoch; }
  void set_epoch(int64_t epoch);
  [[nodiscard]] int64_t size() const;
  [[nodiscard]] int64_t real_rows() const;

  /// Makes the next pass, and only that one, start after this many of each rank's batches.
  void skip_first_batches(int64_t batches);

  /// The position to save, with this rank's cursors. A batch counts once the program has seen it.
  [[nodiscard]] LoaderPosition position();
  /// Makes the open pass, or else the next one, continue from `position`.
  void move_to(LoaderPosition position);

  /// Ends any earlier pass. Collective with a sampler, a stream, `dispatch_batches` or
  /// `pre_sharded`.
  std::shared_ptr<Pass> start_pass();

  // The rest is for the pass.

  /// The batch that comes next, or null at the end of this rank's pass. It stays the same until
  /// `consume`. Collective as `start_pass` is.
  Erased fetch();
  [[nodiscard]] bool has_fetched() const { return fetched_.has_value(); }
  /// Collective once after each new batch. Throws on all ranks if one has failed to read its batch
  /// or is at another position.
  void agree();
  /// Moves the position past the fetched batch.
  HeldBatch consume();
  void complete_epoch();

  enum class Leaving : std::uint8_t {
    Stop,   ///< The job is about to save and stop.
    Peek,   ///< The program took only the first batch, and not in a loop.
    Break,  ///< Any other end before the last batch.
    Error,
  };
  void leave(Leaving how);

 private:
  void choose_seeds(int64_t updates);
  [[nodiscard]] bool is_in_pass() const;
  /// Between passes, undoes a peek and applies `skip_first_batches`.
  void apply_pending_moves();
  [[nodiscard]] bool has_round();
  /// Makes the next sweep start at the data's beginning.
  void rewind();
  void end_sweep();
  void drop_feed();

  LoaderSetup setup_;
  /// Its cursors are out of date while `feed_` exists, which has the current ones.
  LoaderPosition position_;
  std::unique_ptr<Feed> feed_;
  std::optional<Delivery> fetched_;
  /// Describes the fetched batch until `agree` has compared it across ranks.
  std::optional<std::string> unchecked_step_;
  bool may_end_unevenly_ = false;

  int64_t number_ = 0;
  int64_t batches_handed_out_ = 0;
  std::weak_ptr<Pass> pass_;
  std::optional<int64_t> batches_to_skip_;
  bool has_chosen_epoch_ = false;
  /// Where the last pass began. After a peek the loader returns there, unless training has gone on.
  LoaderPosition pass_start_;
  std::optional<int64_t> backward_calls_at_peek_;
};

}  // namespace accel::detail
