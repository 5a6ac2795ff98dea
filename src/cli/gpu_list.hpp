#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/environment.hpp"

namespace accel::detail {

/// The lines that a command prints. Empty if it fails.
std::vector<std::string> lines_from(const std::vector<std::string>& words,
                                    const Environment& environment);

/// The name and memory of each of this machine's GPUs, by nvidia-smi.
std::vector<std::string> list_gpus(const Environment& environment);

/// How many GPUs `CUDA_VISIBLE_DEVICES` leaves to a rank.
int64_t count_visible_gpus(const Environment& environment);

}  // namespace accel::detail
