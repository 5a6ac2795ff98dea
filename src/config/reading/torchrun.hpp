// The ways in which torchrun, and the operators that are built for it, describe a job.
#pragma once

#include "config/config.hpp"

namespace accel::detail {

/// Takes the `PET_` variables, which stand for torchrun's flags, and finds `main_process_ip` and
/// `main_process_port` in `rdzv_endpoint` or in `MASTER_ADDR` and `MASTER_PORT`. The flags and
/// files must have been read.
void read_torchrun_settings(Config& config, const Environment& environment);

}  // namespace accel::detail
