// The built-in hooks that make gradients cheaper to send.
#pragma once

#include <accel/comm_hook.hpp>

#include "config/settings.hpp"

namespace accel::detail {

/// Empty if the settings ask for none.
CommHook make_comm_hook(const Settings& settings);

}  // namespace accel::detail
