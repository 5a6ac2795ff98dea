// Which device a rank trains on.
#pragma once

#include <c10/core/Device.h>

#include "config/settings.hpp"
#include "device/gpus.hpp"

namespace accel::detail {

/// Whether the job runs on GPUs. Throws if it must and cannot. `available` may be null.
bool runs_on_gpus(const DeviceSettings& settings, const Gpus* available);

/// The GPU, among `count`, for a local rank. Ranks beyond the last GPU begin again at the first.
/// Throws if `gpu_ids` names one that is not there.
int choose_gpu(const DeviceSettings& settings, int count, int local_rank);

}  // namespace accel::detail
