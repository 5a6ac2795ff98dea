// The built-in hooks that make gradients cheaper to send.
#pragma once

#include <accel/comm_hook.hpp>

#include <map>

#include "config/settings.hpp"

namespace accel::detail {

/// What PowerSGD carries from one of a bucket's reductions to the next.
struct PowerSgdState {
  int64_t reductions = 0;
  /// This rank's own.
  std::vector<at::Tensor> errors{};
  std::vector<at::Tensor> rights{};
  double loss_scale = 1;  ///< Of the errors.
};
/// By bucket.
using PowerSgdStates = std::map<int64_t, PowerSgdState>;

/// Empty if the settings ask for none.
CommHook make_comm_hook(const Settings& settings, std::shared_ptr<PowerSgdStates> states);

}  // namespace accel::detail
