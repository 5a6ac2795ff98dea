// The arithmetic of gradient accumulation, free of tensors and communication.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>

namespace accel::detail {

/// How much a loss counts among the micro-batches and ranks of a window.
struct LossWeight {
  enum class Kind : std::uint8_t {
    Equal,    ///< As much as any other.
    Rows,     ///< By the samples of the batch in hand.
    Counted,  ///< By the targets of its `cross_entropy`.
    Given,    ///< By what the program passed to `backward`.
  };
  Kind kind = Kind::Equal;
  double value = 1;
  /// Of a counted one: it ignores some targets, or weighs them by class.
  bool is_partial = false;
  /// The samples of the batch in hand, if there is one.
  std::optional<double> rows{};
  /// The mean of `value` over the ranks, where that is known without an exchange.
  std::optional<double> mean{};
  /// Whether all ranks are known to have this `value`.
  bool is_uniform = false;

  [[nodiscard]] bool counts_items() const { return kind == Kind::Counted || kind == Kind::Given; }
};

/// Counts micro-batches into windows and weighs their losses.
///
/// A window's gradient must come out as sum(weight x gradient) / sum(weight) over its micro-batches
/// and ranks, but the total is known only at its end. So earlier micro-batches use a provisional
/// scale, which is corrected before the last one's backward. With equal weights in a full window
/// the provisional scale is the right one, and nothing is corrected.
class Window {
 public:
  explicit Window(int64_t length) : length_(length) {}

  /// Starts a micro-batch. It closes the window if that is full, or if `force_close` is set.
  void begin_micro_batch(bool force_close);

  /// Whether the current micro-batch, or else the last one, closes its window.
  [[nodiscard]] bool closes() const { return closes_; }
  /// Whether gradients are in the provisional scale.
  [[nodiscard]] bool is_open() const { return scale_.has_value(); }
  /// Whether the next micro-batch would be the first of a window, and none is under way.
  [[nodiscard]] bool is_at_boundary() const { return position_ == 0 && !is_open(); }
  /// Whether a closing backward has run since the window began.
  [[nodiscard]] bool is_closed() const { return closed_; }
  /// Whether the window has more micro-batches than the current one.
  [[nodiscard]] bool accumulates() const { return !closes_ || micro_batches_ > 1; }

  struct Factors {
    double accumulated = 1;  ///< To multiply this window's gradients by, before backward.
    double loss = 1;         ///< To multiply the loss by.
  };

  /// The exchanges that a window may need.
  struct Ranks {
    std::function<double(LossWeight)> mean;
    /// Set if ranks mix their gradients before the window closes, and so need one scale.
    std::function<double(double)> max{};
    /// Some ranks have run out of data, and give the weight 0 whatever the others give.
    bool are_uneven = false;
  };

  /// Accounts for a backward call. Only in a closing micro-batch, and only if the ranks' totals can
  /// differ, it calls `ranks.mean`; only in the others, and if the ranks' weights can differ,
  /// `ranks.max`. Throws if the weight is invalid or at odds with the window.
  Factors add_loss(LossWeight weight, const Ranks& ranks);

  /// Closes a window whose closing micro-batch made no backward call.
  Factors close(const Ranks& ranks);

  /// The losses so far stay in the average, whatever `drop_unseen` does later.
  void mark_seen();
  /// Takes the losses since then out of the average. Their micro-batches keep their places.
  void drop_unseen();
  /// The same for all of the window's losses.
  void drop_all();

 private:
  [[nodiscard]] LossWeight fit_to_window(LossWeight weight) const;
  Factors rescale(double scale, double weight);
  Factors close_with(double total, double weight);

  int64_t length_;
  int64_t position_ = 0;  // Micro-batches since the last one that was due to close a window.
  bool closes_ = true;
  bool closed_ = false;
  int64_t micro_batches_ = 0;  // Since a window last closed.
  std::optional<LossWeight::Kind> kind_;
  std::optional<LossWeight> weight_;  // Of the current micro-batch.
  bool weight_is_seen_ = false;
  double earlier_weight_ = 0;
  double seen_weight_ = 0;  // Among the earlier.
  LossWeight usual_;        // The last one that was not 0.
  std::optional<double> scale_;
};

}  // namespace accel::detail
