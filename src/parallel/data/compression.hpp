// The built-in hooks for gradient compression.
#pragma once

#include <accel/comm_hook.hpp>

#include <map>

#include "config/settings.hpp"

namespace accel::detail {

/// What PowerSGD keeps for a bucket between reductions.
struct PowerSgdState {
  int64_t reductions = 0;
  /// This rank's error feedback.
  std::vector<at::Tensor> errors{};
  std::vector<at::Tensor> rights{};
  double loss_scale = 1;  ///< The scale of `errors`.
};
/// By bucket index.
using PowerSgdStates = std::map<int64_t, PowerSgdState>;

/// Empty if compression is off.
CommHook make_comm_hook(const Settings& settings, std::shared_ptr<PowerSgdStates> states);

}  // namespace accel::detail
