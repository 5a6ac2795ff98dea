// What this machine offers to this process.
#pragma once

namespace accel::detail {

/// The physical cores that this process may run on, capped by its container's CPU quota.
int usable_cores();

/// The same, as if no launcher had bound this process to some of the cores.
int machine_cores();

}  // namespace accel::detail
