#pragma once

#include <accel/precision.hpp>

#include <span>

#include "base/report.hpp"
#include "config/settings.hpp"
#include "weights/weight_store.hpp"

namespace accel::detail {

/// Keeps gradients multiplied by the loss scale from a backward until they are reduced. So the
/// program, clipping and optimizers only ever see true gradients, and none can be unscaled twice.
class LossScaling {
 public:
  explicit LossScaling(const ScalerSettings& settings);

  [[nodiscard]] const GradScaler& scaler() const { return scaler_; }
  /// What the gradients are multiplied by at present.
  [[nodiscard]] double factor() const { return factor_.value_or(1); }

  /// Before a backward. Scales the gradients that it will add to.
  void scale(WeightStore& store);
  /// Collective, after a reduction. Also finds the gradients that are not finite on some rank.
  void unscale(WeightStore& store);
  /// Call it when all gradients have been dropped.
  void reset() { factor_.reset(); }

  struct State {
    float scale = 1;
    int64_t clean_updates = 0;
    int64_t overflows = 0;
  };
  [[nodiscard]] State state() const {
    return {scaler_.scale_, scaler_.clean_updates_, scaler_.overflows_};
  }
  /// Loads the state, unless the settings fix the scale.
  void restore(const State& state);

  /// Whether an optimizer of these weights may step. The scale moves once per reduction, however
  /// many optimizers ask, and backs off if any of them may not. Throws if that no longer helps.
  bool judge(WeightStore& store, std::span<const at::Tensor> tensors);

 private:
  void update(bool overflowed);
  [[nodiscard]] bool is_hopeless() const;

  ScalerSettings settings_;
  GradScaler scaler_;
  GradScaler at_reduction_;
  bool was_refused_ = false;  // Since that reduction.
  std::optional<double> factor_;
  int64_t skips_in_a_row_ = 0;
};

}  // namespace accel::detail
