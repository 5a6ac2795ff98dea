// The arithmetic of gradient accumulation, without tensors or communication.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>

namespace accel::detail {

/// How much a loss counts among the micro-batches and ranks of a window.
struct LossWeight {
  enum class Kind : std::uint8_t {
    Equal,    ///< Like every other loss.
    Rows,     ///< By the current batch's samples.
    Counted,  ///< By the targets of its `cross_entropy`.
    Given,    ///< By the weight passed to `backward`.
  };
  Kind kind = Kind::Equal;
  double value = 1;
  /// Whether a `Counted` loss ignores targets or has class weights.
  bool is_partial = false;
  /// The number of samples in the current batch, if there is one.
  std::optional<double> rows{};
  /// The mean of `value` over the ranks, if known without communication.
  std::optional<double> mean{};
  /// Whether all ranks are known to have this `value`.
  bool is_uniform = false;

  [[nodiscard]] bool counts_items() const { return kind == Kind::Counted || kind == Kind::Given; }
};

/// Groups micro-batches into accumulation windows, one per update, and weights their losses.
///
/// A window's gradient is sum(weight x gradient) / sum(weight) over micro-batches and ranks, but
/// the total weight is known only at its end. So earlier micro-batches use a provisional scale,
/// which is corrected before the last backward. A full window of equal weights needs no correction.
class Window {
 public:
  /// With `sums`, the gradient is also multiplied by the window's number of micro-batches.
  explicit Window(int64_t length, bool sums = false) : length_(length), sums_(sums) {}

  /// Starts a micro-batch, which closes the window if it fills it or if `force_close` is set.
  void begin_micro_batch(bool force_close);

  /// Whether the current micro-batch, or else the last one, closes its window.
  [[nodiscard]] bool closes() const { return closes_; }
  /// Whether gradients are in the provisional scale.
  [[nodiscard]] bool is_open() const { return scale_.has_value(); }
  /// Whether no window is under way.
  [[nodiscard]] bool is_at_boundary() const { return position_ == 0 && !is_open(); }
  /// Whether a closing backward has run since the window began.
  [[nodiscard]] bool is_closed() const { return closed_; }
  /// Whether the window has more micro-batches than the current one.
  [[nodiscard]] bool accumulates() const { return !closes_ || micro_batches_ > 1; }

  struct Factors {
    double accumulated = 1;  ///< Multiplies the window's gradients before backward.
    double loss = 1;         ///< Multiplies the loss.
  };

  /// The collectives that a window may need.
  struct Ranks {
    std::function<double(LossWeight)> mean;
    /// Set if ranks mix their gradients before the window closes, and so need one scale.
    std::function<double(double)> max{};
    /// For `Accumulation`, which calls it after `add_loss` and before it moves any gradient.
    std::function<void()> meet = [] {};
    /// Some ranks have run out of data. Their weight 0 fits a window of any `LossWeight::Kind`.
    bool are_uneven = false;
  };

  /// Accounts for a backward call. A closing micro-batch calls `ranks.mean` if the ranks' totals
  /// can differ. Any other calls `ranks.max` if their weights can differ. Throws if the weight is
  /// invalid or conflicts with the window's other losses.
  Factors add_loss(LossWeight weight, const Ranks& ranks);

  /// Closes a window whose closing micro-batch made no backward call.
  Factors close(const Ranks& ranks);

  /// Marks the losses so far as seen by an optimizer's `step`.
  void mark_seen();
  /// Removes losses since `mark_seen` from the average. Their micro-batches still fill the window.
  void drop_unseen();
  /// Removes all losses from the average.
  void drop_all();

 private:
  [[nodiscard]] LossWeight fit_to_window(LossWeight weight) const;
  Factors rescale(double scale, double weight);
  Factors close_with(double total, double weight);

  int64_t length_;
  bool sums_;
  int64_t position_ = 0;  // Micro-batches since the last one that was due to close a window.
  bool closes_ = true;
  bool closed_ = false;
  int64_t micro_batches_ = 0;  // Since a window last closed.
  std::optional<LossWeight::Kind> kind_;
  std::optional<LossWeight> weight_;  // Of the current micro-batch.
  bool weight_is_seen_ = false;
  double earlier_weight_ = 0;
  double seen_weight_ = 0;  // Part of `earlier_weight_`.
  LossWeight usual_;        // The last non-zero weight.
  std::optional<double> scale_;
};

}  // namespace accel::detail
