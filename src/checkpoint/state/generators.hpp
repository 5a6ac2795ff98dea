// The state of a rank's generators: the CPU's, and its GPU's if it has one.
#pragma once

#include "checkpoint/state/progress.hpp"

namespace accel::detail {

/// For sending to the rank that will describe them.
std::string generator_bytes(c10::Device device);
Datum describe_generators(std::string_view bytes, Snapshot& snapshot);
Change plan_generators(const StoredCheckpoint& checkpoint, int rank, c10::Device device);

}  // namespace accel::detail
