#pragma once

#include <cstdint>

namespace accel {

namespace detail {
class LossScaling;
}

struct AutocastOptions {
  /// If false, autocast is off in the scope, even inside prepared models.
  bool enabled = true;
};

/// The factor by which `backward` multiplies a loss, so that small fp16 gradients do not underflow.
/// It shrinks after overflows, grows after many updates without one, and is equal on all ranks.
class GradScaler {
 public:
  [[nodiscard]] bool is_enabled() const { return enabled_; }
  /// The factor for the next `backward`; 1 if the scaler is off.
  [[nodiscard]] double get_scale() const { return scale_; }

 private:
  friend detail::LossScaling;
  GradScaler() = default;

  bool enabled_ = false;
  float scale_ = 1;
  int64_t clean_updates_ = 0;  // In a row.
  int64_t overflows_ = 0;      // In a row.
};

}  // namespace accel
