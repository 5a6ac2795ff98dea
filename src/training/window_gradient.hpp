#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <optional>

#include "torch_internals/tensors.hpp"
#include "weights/weight.hpp"

namespace accel::detail {

/// One weight's gradient during an accumulation window. Sharding's placeholders must be hidden
/// around every call.
///
/// The sums are held here, and `grad()` shows a copy until the window closes. So whatever a loop
/// does to `grad()` in every micro-batch, such as LibTorch's clipping, takes effect once, on the
/// whole window. Clearing `grad()` drops only what the optimizer's `step` has not seen yet.
class WindowGradient final : public Weight::Attachment {
 public:
  explicit WindowGradient(Weight& weight) : weight_(weight) {}
  static WindowGradient& of(Weight& weight) { return weight.attachment<WindowGradient>(); }

  /// Before a window's first backward. Sets aside what earlier windows left.
  void open();
  /// Applies what the program has done to `grad()` in an open window, and returns whether it was
  /// cleared. With `spares`, that drops nothing unless `step` is also called inside windows.
  /// Throws if the program has added to it or replaced it.
  bool follow_clearing(bool spares);
  /// Takes the copy out of `grad()`, before a later backward of the window.
  void hide();
  /// Multiplies this window's sums.
  void scale(double factor);
  /// Adds `grad()` to the sums, after a backward that leaves the window open.
  void collect();
  /// Marks the sums as seen, for a `step` that leaves the window open.
  void keep();

  /// After `hide`. Makes the whole sum the gradient. A copy for `restore` takes memory during the
  /// closing backward, so it is made only on request.
  void close(bool keeps_copy);
  /// Notes what `grad()` is, so that later changes show. For after a closing backward.
  void watch();
  /// Before another backward of the closing micro-batch. If the gradient has been cleared, brings
  /// back what `step` saw in earlier micro-batches, times `factor`. Throws if it has no copy.
  void restore(double factor);
  /// Frees the sums, when the gradient is used for an update or dropped.
  void release();
  void on_gradient_dropped() override { release(); }
  /// When the next window begins. What `restore` brought back for no update is cleared again.
  void expire();

  /// Whether it holds a gradient that no `step` has seen.
  [[nodiscard]] bool has_unseen() const { return has_unseen_; }
  /// Whether it holds a gradient that the program cleared, and that was spared.
  [[nodiscard]] bool has_spared() const { return has_spared_; }
  /// Whether `grad()` is just what `restore` brought back, for a weight that has stayed frozen.
  [[nodiscard]] bool is_only_restored() const { return is_only_restored_; }

 private:
  /// Recognises the tensor that the program was shown, without keeping its memory alive.
  struct Shown {
    explicit Shown(const at::Tensor& gradient);
    const void* storage;
    const void* data;
    WriteWatch writes;
  };
  struct Sums {
    at::Tensor earlier;  ///< Left by earlier windows, and so outside this one's average.
    at::Tensor seen;
    at::Tensor unseen;
    std::optional<Shown> shown;
  };
  enum class Clearing : std::uint8_t { None, Zeroed, Reset };

  /// Calls `visit(gradient, sums)`. A sharded weight has a whole gradient besides its shard's.
  template <typename Visit>
  void for_each(Visit visit);
  Clearing find_clearing(bool is_open);

  Weight& weight_;
  std::array<Sums, 2> sums_;
  bool has_unseen_ = false;
  bool has_spared_ = false;
  bool earlier_is_seen_ = false;
  bool lacks_copy_ = false;
  Clearing undone_ = Clearing::None;  // By `restore`.
  bool is_only_restored_ = false;
  bool is_stepped_inside_windows_ = false;
};

}  // namespace accel::detail
