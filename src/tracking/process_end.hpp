// The ways in which a process ends without destroying its `Accelerator`.
#pragma once

#include <accel/tracker.hpp>

#include <functional>

namespace accel::detail {

/// Registers `callback`, in place of any earlier one, to run once when the process ends. It gets
/// `Failed` for an uncaught exception or an exit status other than 0. It may be empty. The
/// program's own terminate handler runs after it. A child of `fork` does not run it.
void on_process_end(std::function<void(RunStatus)> callback);

}  // namespace accel::detail
