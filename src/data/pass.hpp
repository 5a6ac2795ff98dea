#pragma once

#include <memory>
#include <string>
#include <vector>

#include "data/batch_in_hand.hpp"
#include "data/feeds.hpp"

namespace accel::detail {

class Loader;

/// One loop over a loader. It looks one round ahead, to know when a batch is the last.
class Pass {
 public:
  /// The rounds that are left.
  struct Course {
    std::unique_ptr<Feed> feed;
    bool may_be_uneven = false;
  };

  Pass(std::shared_ptr<Loader> loader, int rank);

  /// Makes `next` ask the loader for a new course.
  void change_course() { needs_course_ = true; }

  /// This rank's next batch, or null at the end, which completes the loader's epoch.
  Erased next();
  /// Stops the workers. `next` throws from then on.
  void close() { feed_.reset(); }

  [[nodiscard]] const Loader& loader() const { return *loader_; }
  [[nodiscard]] bool is_open() const { return feed_ != nullptr; }
  [[nodiscard]] bool at_last_batch() const { return !has_rows(upcoming_); }
  /// Every rank's share of the current round.
  [[nodiscard]] const std::vector<Share>& shares() const { return current_; }

  [[nodiscard]] BatchInHand batch_in_hand() const;

  /// Throws if some ranks may leave the loop before others, so that a collective in it could hang.
  void require_even(std::string_view operation) const;

 private:
  void take_course();
  [[nodiscard]] bool has_rows(const std::vector<Share>& shares) const;

  std::shared_ptr<Loader> loader_;  // Before the feed, whose workers use its dataset.
  std::unique_ptr<Feed> feed_;
  int rank_;
  bool may_be_uneven_ = false;
  bool needs_course_ = false;
  bool finished_ = false;
  std::vector<Share> current_;
  std::vector<Share> upcoming_;
};

/// The passes over prepared loaders that are under way. An evaluation loop inside a training loop
/// hides the outer pass only while it runs.
class ActivePasses {
 public:
  void add(const std::shared_ptr<Pass>& pass);
  /// The pass started last among those still open, or null.
  [[nodiscard]] std::shared_ptr<const Pass> innermost() const;
  /// For a loader that is being prepared.
  int64_t make_number() { return ++loaders_; }

 private:
  int64_t loaders_ = 0;
  std::vector<std::weak_ptr<Pass>> passes_;
};

}  // namespace accel::detail
