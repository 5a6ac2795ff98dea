// The cores and memory of this machine.
#pragma once

#include <cstdint>

namespace accel::detail {

/// The physical cores that this process may run on, capped by its container's CPU quota.
int usable_cores();

/// `usable_cores()` as if no launcher had bound this process to some of the cores.
int machine_cores();

/// Binds this process to part `index` of its physical cores, cut into `parts`. With fewer cores
/// than parts, it gets one.
void bind_to_share(int64_t index, int64_t parts);

/// Hands memory that the C library keeps for later back to the system.
void return_free_memory();

/// Asks for huge pages, which take far less time per byte when they are first written to.
void prefer_huge_pages(void* memory, int64_t bytes);

}  // namespace accel::detail
